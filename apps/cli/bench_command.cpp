#include <sys/resource.h>

#include <nlohmann/json.hpp>

#include "base/machine.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/model_argument.h"
#include "engine/bench.h"
#include "engine/devices.h"

namespace quern::cli {
namespace {

std::string test_name(const BenchTest& test) {
  std::string name =
      test.prompt > 0 ? fmt::format("pp{}", test.prompt) : fmt::format("tg{}", test.generated);
  if (test.depth > 0) name += fmt::format(" @ d{}", test.depth);
  if (test.parallel > 1) name += fmt::format(" x{}", test.parallel);
  return name;
}

std::string_view limit_name(const LimitShare& limit) {
  return limit.memory_bound ? "memory" : "arithmetic";
}

int64_t peak_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
#ifdef __APPLE__
  return usage.ru_maxrss;
#else
  return usage.ru_maxrss * 1024;
#endif
}

std::string limit_text(const std::optional<LimitShare>& limit) {
  return limit ? fmt::format("{:.0f}% of {}", limit->share * 100, limit_name(*limit)) : "none";
}

std::string profile_table(const BenchResult& result, const Rates& rates) {
  double total = 0;
  for (const ProfileEntry& entry : result.profile) total += entry.seconds;
  std::vector<Row> rows = {{"operation", "count", "µs each", "of the step", "MB each", "GMAC each",
                            "share of the limit"}};
  for (const auto& [name, count, seconds, work, kernels] : result.profile) {
    const auto each = [times = count](double amount) {
      return fmt::format("{:.2f}", amount / times);
    };
    const auto part = [&](double time) { return fmt::format("{:.1f}%", 100 * time / total); };
    const bool counted = work.bytes > 0;
    rows.push_back({name, std::to_string(count), each(seconds * 1e6), part(seconds),
                    counted ? each(work.bytes / 1e6) : "", counted ? each(work.macs / 1e9) : "",
                    counted ? limit_text(share_of_limit(work, seconds, rates)) : ""});
    if (kernels.size() < 2) continue;
    for (const auto& [kernel, time] : kernels) {
      rows.push_back({"  " + kernel, "", each(time * 1e6), part(time), "", "", ""});
    }
  }
  return fmt::format("\nThe last step of {}, {:.3f} ms:\n\n", test_name(result.test), total * 1e3) +
         format_table(rows, "<>>>>>>", true);
}

struct Measurements {
  std::string model;
  std::string device;
  int64_t peak_bytes = 0;
  bool whole = true;  ///< on one device, whose limits then apply
  Rates rates;
  std::vector<BenchResult> results;
};

double share_of_uses(int64_t count, const BenchResult& result) {
  return static_cast<double>(count) / static_cast<double>(result.traffic.uses);
}

double bytes_moved_per_token(const BenchResult& result) {
  const BenchTest& test = result.test;
  return static_cast<double>(result.traffic.bytes_moved) / (test.prompt + test.generated) /
         test.parallel / static_cast<double>(result.seconds.size());
}

std::string traffic_line(const BenchResult& result) {
  const auto percent = [&](int64_t count) { return 100 * share_of_uses(count, result); };
  const int64_t on_host = result.traffic.on_host;
  return fmt::format("\nExpert cache in {}: {:.1f}% hits, {}{} moved for each token\n",
                     test_name(result.test), percent(result.traffic.hits),
                     on_host > 0 ? fmt::format("{:.1f}% left to the CPU, ", percent(on_host)) : "",
                     format_bytes(bytes_moved_per_token(result)));
}

std::string as_table(const Measurements& measured) {
  std::vector<Row> rows = {{"test", "device", "tokens/s", "share of the limit"}};
  for (const BenchResult& result : measured.results) {
    rows.push_back({test_name(result.test), measured.device,
                    fmt::format("{:.2f} ± {:.2f}", result.mean, result.deviation),
                    limit_text(share_of_limit(result, measured.rates))});
  }
  std::string text = format_table(rows, "<<>>", true);
  if (measured.rates.bytes_per_second > 0) {
    text +=
        fmt::format("\nMeasured limits: memory {:.1f} GB/s, arithmetic {:.0f} GMAC/s\n",
                    measured.rates.bytes_per_second / 1e9, measured.rates.macs_per_second / 1e9);
  }
  for (const BenchResult& result : measured.results) {
    if (result.traffic.uses > 0) text += traffic_line(result);
    if (!result.profile.empty()) text += profile_table(result, measured.rates);
  }
  return text;
}

std::string as_json(const Measurements& measured) {
  using Json = nlohmann::ordered_json;
  Json all = Json::array();
  for (const BenchResult& result : measured.results) {
    Json& json = all.emplace_back();
    json["model_filename"] = measured.model;
    json["cpu_info"] = machine().processor;
    json["device"] = measured.device;
    json["n_prompt"] = result.test.prompt;
    json["n_gen"] = result.test.generated;
    json["n_depth"] = result.test.depth;
    json["n_parallel"] = result.test.parallel;
    json["avg_ts"] = result.mean;
    json["stddev_ts"] = result.deviation;
    json["samples_seconds"] = result.seconds;
    json["peak_bytes"] = measured.peak_bytes;
    if (result.traffic.uses > 0) {
      json["expert_hit_rate"] = share_of_uses(result.traffic.hits, result);
      json["expert_cpu_rate"] = share_of_uses(result.traffic.on_host, result);
      json["expert_bytes_moved_per_token"] = bytes_moved_per_token(result);
    }
    if (const std::optional<LimitShare> limit = share_of_limit(result, measured.rates)) {
      json["limit"] = limit_name(*limit);
      json["limit_share"] = limit->share;
      json["limit_bytes_per_second"] = measured.rates.bytes_per_second;
      json["limit_macs_per_second"] = measured.rates.macs_per_second;
    }
    for (const ProfileEntry& entry : result.profile) {
      json["profile"].push_back({{"operation", entry.name},
                                 {"count", entry.count},
                                 {"seconds", entry.seconds},
                                 {"bytes", entry.work.bytes},
                                 {"macs", entry.work.macs}});
    }
  }
  return all.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

class Bench final : public Command {
 public:
  Options options() override {
    Options lists = {
        Option("-p, --n-prompt N,...", "tokens of a prompt to read, or 0 (default: 512)",
               integers(prompts_, 0, kMaxContext)),
        Option("-n, --n-gen N,...", "tokens to generate, or 0 (default: 128)",
               integers(generated_, 0, kMaxContext)),
        Option("-d, --n-depth N,...", "tokens already in the cache (default: 0)",
               integers(depths_, 0, kMaxContext)),
        Option("-np, -npl, --parallel N,...", "sequences at once (default: 1)",
               integers(parallels_, 1, kMaxSequences)),
    };
    for (Option& list : lists) list.repeatable = true;
    const Options own = {
        Option("-r, --repetitions N", "(default: 3)", integer(repetitions_, 1)),
        Option("-o, --output FORM", "md (default) or json", choice(form_, {"md", "json"})),
        Option("--limits", "measure the hardware's limits for the JSON too", assign(limits_)),
        Option("--profile", "time each operation of each test's last step", assign(profile_)),
    };
    return model_.options() + lists + own;
  }

  ModelArgument* model() override { return &model_; }

  void run() override {
    const std::vector<BenchTest> tests = this->tests();
    require_usage(!tests.empty(), "with -p 0 and -n 0 there is nothing to time");
    Measurements measured = measure(tests);
    // This takes much memory of its own: only once the model has gone, and not within a budget.
    const bool budgeted = model_.load.memory > 0 || model_.load.gpu_memory > 0;
    if (limits_ || (form_ != "json" && measured.whole && !budgeted)) {
      measured.rates = open_device(measured.device, model_.load.threads)->measure_rates();
    }
    print(form_ == "json" ? as_json(measured) : as_table(measured));
  }

 private:
  std::vector<BenchTest> tests() const {
    const auto given_or = [](const std::vector<int>& list, int usual) {
      return list.empty() ? std::vector{usual} : list;
    };
    std::vector<BenchTest> tests;
    for (const int parallel : given_or(parallels_, 1)) {
      for (const int depth : given_or(depths_, 0)) {
        for (const int prompt : given_or(prompts_, 512)) {
          if (prompt > 0) tests.push_back({prompt, 0, depth, parallel});
        }
        for (const int generated : given_or(generated_, 128)) {
          if (generated > 0) tests.push_back({0, generated, depth, parallel});
        }
      }
    }
    return tests;
  }

  Measurements measure(const std::vector<BenchTest>& tests) const {
    const ModelFile file = model_.open();
    const std::unique_ptr<Engine> engine = file.load(bench_options(model_.load, tests));
    Measurements measured{
        .model = file.path, .device = engine->backend().name(), .whole = engine->fit().is_whole()};
    for (const BenchTest& test : tests) {
      measured.results.push_back(run_bench(*engine, test, repetitions_, console_reporter()));
      std::vector<ProfileEntry>& profile = measured.results.back().profile;
      require(!profile_ || !profile.empty(), "{} does not time its operations", measured.device);
      if (!profile_) profile.clear();
    }
    measured.peak_bytes = peak_resident_bytes();
    return measured;
  }

  ModelArgument model_;
  std::vector<int> prompts_;
  std::vector<int> generated_;
  std::vector<int> depths_;
  std::vector<int> parallels_;
  int repetitions_ = 3;
  bool limits_ = false;
  bool profile_ = false;
  std::string form_ = "md";
};

}  // namespace

std::unique_ptr<Command> bench_command() { return std::make_unique<Bench>(); }

}  // namespace quern::cli
