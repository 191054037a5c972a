// One engine for many callers: requests come from any thread, and run together on one of its own.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "engine/logprobs.h"

namespace quern {

/// A request, and what is wanted of it. Only positions from `request.logits_from` on have logits
/// and log probabilities: the prompt's last position gives those of the answer's first token.
struct Job {
  Request request;
  /// Asks for log probabilities, with so many of the likeliest tokens beside each.
  std::optional<int> top_logprobs;
  bool keep_logits = false;
  /// Called when there is news to take, once until it is taken. It runs on the engine's thread, so
  /// it must be quick, and must neither throw nor use the ticket or the service.
  std::function<void()> on_news;
};

/// What the model made of one position.
struct Prediction {
  int position = 0;
  /// The token at the next position: the answer's, or the prompt's own. `kNoToken` if there is
  /// none.
  Token token = kNoToken;
  bool sampled = false;  ///< whether `token` is part of the answer, an end token included
  Logprobs logprobs;
  std::vector<float> logits;
};

/// What has happened to a job since it was last asked.
struct News {
  std::vector<Prediction> predictions;
  int cached_tokens = 0;  ///< of the prompt; known from the first prediction or the finish on
  std::optional<Finish> finish;  ///< the job is over. Later news repeat it
  std::string error;             ///< the cause, with `Finish::Failed`
};

/// A job in a service. To drop it is to cancel the job. It may outlive the service.
class Ticket {
 public:
  struct Shared;
  explicit Ticket(std::shared_ptr<Shared> shared) : shared_(std::move(shared)) {}
  Ticket(Ticket&&) noexcept = default;
  Ticket& operator=(Ticket&& other) noexcept;
  ~Ticket() { cancel(); }

  /// Waits up to `patience` for a prediction or the finish. Any thread may call it.
  News take(std::chrono::milliseconds patience = {});
  /// Ends the job as `Finish::Cancelled` unless it is over. What it has read stays cached. Once
  /// this returns, `on_news` is not called again. Any thread may call it.
  void cancel();

 private:
  std::shared_ptr<Shared> shared_;
};

struct ServiceStatistics {
  int running = 0;
  int waiting = 0;           ///< for a sequence or for room in the cache
  int64_t cache_tokens = 0;  ///< that the cache can hold
  int64_t cache_in_use = 0;  ///< by running jobs; the rest is free, or holds old prefixes
  int snapshots = 0;
  // Since the start:
  int64_t prompt_tokens = 0;  ///< of jobs that have begun, with the cached ones
  int64_t cached_tokens = 0;
  int64_t sampled_tokens = 0;
  int64_t preemptions = 0;
  double busy_seconds = 0;
  ExpertTraffic experts;
};

/// Jobs start in the order they came, and each gets the answer that it would get alone. Any thread
/// may call any function.
class Service {
 public:
  /// Loads the model. `options.sequences` jobs run at once, and share one
  /// cache of `options.cache_tokens`, by default as large as is useful.
  Service(const gguf::File& file, LoadOptions options, const Reporter& reporter = {});
  /// Cancels what is left, and waits for the step that is running.
  ~Service();

  /// For what never changes: the model, the sizes, the device's name and the default sampler.
  const Engine& engine() const { return engine_; }

  /// Queues a job, with no limit on the queue. Throws if the request is refused.
  Ticket submit(Job job);

  ServiceStatistics statistics() const;
  /// The device's error, once there has been one. It has failed every job, and fails all new ones.
  std::optional<std::string> failure() const;

 private:
  class Loop;
  Engine engine_;
  std::unique_ptr<Loop> loop_;
};

}  // namespace quern
