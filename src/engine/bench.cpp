#include "engine/bench.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/stopwatch.h"

namespace quern {
namespace {

void validate(const BenchTest& test) {
  require(std::min({test.prompt, test.generated, test.depth}) >= 0,
          "a test cannot have a negative number of tokens");
  require((test.prompt > 0) != (test.generated > 0),
          "a test either reads a prompt or generates tokens");
  require(test.parallel >= 1, "a test needs at least one sequence");
}

/// The sequences of one test, with `depth` tokens in the cache of each. Not all state can be cut
/// back, so each repetition runs on forks of them.
class Bench {
 public:
  Bench(Engine& engine, const BenchTest& test) : engine_(engine), histories_(test.parallel) {
    if (test.depth == 0) return;
    for (std::vector<Token>& history : histories_) {
      history = random_tokens(test.depth);
      bases_.emplace_back(engine).start({.prompt = history, .max_tokens = 0});
    }
    run_to_end();
  }

  /// Feeds each sequence `prompt` tokens at once, and then one at a time until it has sampled
  /// `samples` times. Returns the seconds that took.
  double time(int prompt, int samples) {
    std::vector<Sequence> sequences;
    for (size_t i = 0; i < histories_.size(); ++i) {
      Request request = {.prompt = histories_[i],
                         .max_tokens = samples,
                         .sampler = engine_.default_sampler(),
                         .seed = i,
                         .forced = random_tokens(samples)};
      for (const Token token : random_tokens(prompt)) request.prompt.push_back(token);
      sequences.push_back(bases_.empty() ? Sequence(engine_) : bases_[i].fork());
      sequences.back().start(std::move(request));
    }
    const Stopwatch watch;
    run_to_end();
    return watch.seconds();
  }

 private:
  std::vector<Token> random_tokens(int count) {
    std::vector<Token> tokens(count);
    for (Token& token : tokens) token = mix(0, draws_++) % engine_.model().vocabulary();
    return tokens;
  }

  void run_to_end() {
    for (size_t finished = 0; finished < histories_.size();) {
      for (const Event& event : engine_.advance()) {
        require(event.finish != Finish::Failed, "{}", event.error);
        finished += event.finish.has_value();
      }
    }
  }

  Engine& engine_;
  std::vector<std::vector<Token>> histories_;
  std::vector<Sequence> bases_;
  uint64_t draws_ = 0;
};

/// Includes the last token sampled.
int64_t length_of(const BenchTest& test) {
  return int64_t{test.depth} + test.prompt + test.generated + 1;
}

Work work_of(const Engine& engine, const BenchTest& test) {
  Work work;
  for (int step = 0; step < std::max(test.generated, 1); ++step) {
    work += step_work(engine.model().plan, engine.sizing().capacity,
                      {test.parallel, std::max(test.prompt, 1), test.depth + step});
  }
  return work;
}

}  // namespace

LoadOptions bench_options(LoadOptions options, std::span<const BenchTest> tests) {
  require(!tests.empty(), "there is nothing to measure: -p and -n are both 0");
  int forks = 0;
  for (const BenchTest& test : tests) {
    validate(test);
    const int context = options.context > 0 ? options.context : kMaxContext;
    const int64_t fed = length_of(test) - 1;
    require(fed <= context, "a test needs {} tokens, but the context holds {}", fed, context);
    options.longest = std::max<int>(options.longest, length_of(test));
    options.sequences = std::max(options.sequences.value_or(1), test.parallel);
    if (test.depth > 0) forks = std::max(forks, test.parallel);
  }
  options.snapshots = forks;
  options.context = options.longest;  // random tokens need no training for their length
  return options;
}

BenchResult run_bench(Engine& engine, const BenchTest& test, int repetitions,
                      const Reporter& reporter) {
  validate(test);
  check_fits(length_of(test), engine.context());
  require(repetitions >= 1, "a test needs at least one repetition");
  const int prompt = std::max(test.prompt, 1);
  const double tokens = static_cast<double>(test.prompt + test.generated) * test.parallel;

  reporter.progress("measuring", 0, repetitions);
  Bench bench(engine, test);
  bench.time(prompt, std::clamp(test.generated, 1, 2));
  BenchResult result = {.test = test, .work = work_of(engine, test)};
  result.traffic.add(engine.traffic(), -1);
  for (int done = 1; done <= repetitions; ++done) {
    result.seconds.push_back(bench.time(prompt, std::max(test.generated, 1)));
    result.mean += tokens / result.seconds.back() / repetitions;
    reporter.progress("measuring", done, repetitions);
  }
  result.traffic.add(engine.traffic());
  result.profile = engine.profile();
  double squares = 0;
  for (const double seconds : result.seconds)
    squares += std::pow(tokens / seconds - result.mean, 2);
  result.deviation = std::sqrt(squares / std::max(repetitions - 1, 1));
  return result;
}

std::optional<LimitShare> share_of_limit(const BenchResult& result, const Rates& rates) {
  const BenchTest& test = result.test;
  const double tokens = static_cast<double>(test.prompt + test.generated) * test.parallel;
  return share_of_limit(result.work, tokens / result.mean, rates);
}

std::optional<LimitShare> share_of_limit(const Work& work, double seconds, const Rates& rates) {
  if (rates.bytes_per_second <= 0 || rates.macs_per_second <= 0) return std::nullopt;
  const double reading = work.bytes / rates.bytes_per_second;
  const double computing = work.macs / rates.macs_per_second;
  return LimitShare{std::max(reading, computing) / seconds, reading > computing};
}

}  // namespace quern
