// The tests of llama-bench, run through the scheduler as real requests are.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "engine/work.h"

namespace quern {

/// Each of `parallel` sequences, with `depth` tokens in its cache, either reads a prompt or
/// generates: one of the first two counts is 0.
struct BenchTest {
  int prompt = 0;
  int generated = 0;
  int depth = 0;
  int parallel = 1;
};

struct BenchResult {
  BenchTest test;
  std::vector<double> seconds;        ///< of each repetition
  double mean = 0;                    ///< tokens a second, over all sequences
  double deviation = 0;               ///< of those rates
  Work work;                          ///< of one repetition
  ExpertTraffic traffic;              ///< of all of them
  std::vector<ProfileEntry> profile;  ///< of its last step
};

/// Options that set aside just what the tests need.
LoadOptions bench_options(LoadOptions options, std::span<const BenchTest> tests);

/// Runs a warm-up and then the timed repetitions. Every sequence and step is fed its own random
/// token; sampling, with the model's settings, is timed and its result discarded.
BenchResult run_bench(Engine& engine, const BenchTest& test, int repetitions,
                      const Reporter& reporter = {});

/// How close a result is to the tighter of the hardware's two limits.
struct LimitShare {
  double share = 0;  ///< 1 is the limit
  bool memory_bound = false;
};

/// None if the device has no limit to speak of.
std::optional<LimitShare> share_of_limit(const BenchResult& result, const Rates& rates);
std::optional<LimitShare> share_of_limit(const Work& work, double seconds, const Rates& rates);

}  // namespace quern
