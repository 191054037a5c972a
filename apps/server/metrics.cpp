#include "server/metrics.h"

namespace quern::server {
namespace {

std::string heading(std::string_view name, std::string_view type, std::string_view help) {
  return fmt::format("# HELP quern_{0} {1}\n# TYPE quern_{0} {2}\n", name, help, type);
}

std::string single(std::string_view name, double value, std::string_view help) {
  return heading(name, name.ends_with("_total") ? "counter" : "gauge", help) +
         fmt::format("quern_{} {}\n", name, value);
}

}  // namespace

void Metrics::Histogram::add(double seconds) {
  for (size_t i = 0; i < kBounds.size(); ++i) at_most[i] += seconds <= kBounds[i] ? 1 : 0;
  ++count;
  sum += seconds;
}

std::string Metrics::Histogram::text(std::string_view name, std::string_view help) const {
  std::string lines = heading(name, "histogram", help);
  for (size_t i = 0; i < kBounds.size(); ++i) {
    lines += fmt::format("quern_{}_bucket{{le=\"{}\"}} {}\n", name, kBounds[i], at_most[i]);
  }
  return lines + fmt::format(
                     "quern_{0}_bucket{{le=\"+Inf\"}} {1}\nquern_{0}_sum {2}\n"
                     "quern_{0}_count {1}\n",
                     name, count, sum);
}

void Metrics::count_request(std::string_view route, int status) {
  const std::scoped_lock lock(mutex_);
  ++requests_[{std::string(route), status}];
}

void Metrics::count_answer(const Usage& usage) {
  const std::scoped_lock lock(mutex_);
  first_token_.add(usage.first_token_seconds);
  whole_answer_.add(usage.first_token_seconds + usage.later_seconds);
}

std::string Metrics::text(const ServiceStatistics& engine) const {
  std::string text =
      single("sequences_running", engine.running, "Answers being worked on.") +
      single("sequences_waiting", engine.waiting, "Answers that wait for their turn.") +
      single("cache_tokens", engine.cache_tokens, "Tokens that the cache can hold.") +
      single("cache_used_tokens", engine.cache_in_use, "Tokens held by running answers.") +
      single("snapshots", engine.snapshots, "Positions whose slots and windows are cached.") +
      single("prompt_tokens_total", engine.prompt_tokens, "Prompt tokens, cached or not.") +
      single("cached_tokens_total", engine.cached_tokens, "Prompt tokens found in the cache.") +
      single("generated_tokens_total", engine.sampled_tokens, "Tokens generated.") +
      single("preemptions_total", engine.preemptions, "Answers put back for lack of cache.") +
      single("busy_seconds_total", engine.busy_seconds, "Time that the engine was at work.") +
      single("expert_uses_total", engine.experts.uses, "Experts asked of the expert cache.") +
      single("expert_hits_total", engine.experts.hits, "Those that it held.") +
      single("expert_cpu_runs_total", engine.experts.on_host,
             "Misses that a GPU left to the CPU.") +
      single("expert_moved_bytes_total", engine.experts.bytes_moved,
             "Brought for the other misses.");
  const std::scoped_lock lock(mutex_);
  text += heading("requests_total", "counter", "Requests that have ended.");
  for (const auto& [labels, count] : requests_) {
    text += fmt::format("quern_requests_total{{route=\"{}\",status=\"{}\"}} {}\n", labels.first,
                        labels.second, count);
  }
  return text + first_token_.text("first_token_seconds", "Time to a request's first token.") +
         whole_answer_.text("answer_seconds", "Time to a request's last token.");
}

}  // namespace quern::server
