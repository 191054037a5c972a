#pragma once

#include <memory>
#include <span>
#include <utility>

#include "engine/fitting.h"
#include "engine/profile.h"
#include "engine/request.h"
#include "engine/scheduler.h"
#include "gguf/file.h"
#include "models/model.h"
#include "plan/backend.h"

namespace quern {

/// A model loaded on a device, running any number of sequences. One caller at a time.
class Engine {
 public:
  /// Whatever can be refused is refused before the weights are read. `file` may go afterwards.
  Engine(const gguf::File& file, const LoadOptions& options, const Reporter& reporter = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  const models::Model& model() const { return model_; }
  Backend& backend() const { return *backend_; }
  const Fit& fit() const { return fit_; }
  const Sizing& sizing() const { return fit_.sizing; }
  int context() const { return sizing().context; }
  const Sampler& default_sampler() const { return default_sampler_; }

  /// Runs one step for all sequences that have a request. The events, of which a chunk of a prompt
  /// may have none, stay valid until the next call. A read that fails ends the requests that needed
  /// it. After an error from the device, every call fails.
  std::span<const Event> advance();

  Roster::Load load() const { return scheduler_.load(); }
  ExpertTraffic traffic() const { return program_->traffic(); }

  /// Where the time of the last step went. Its work is counted as if its sequences were alike.
  std::vector<ProfileEntry> profile() const;

 private:
  friend class Sequence;

  models::Model model_;
  Sampler default_sampler_;
  std::unique_ptr<Backend> backend_;
  std::vector<Site> sites_;  ///< by rank
  Fit fit_;
  Scheduler scheduler_;  // outlives the program, which may still be writing logits into it
  std::unique_ptr<Program> program_;
  StepShape last_shape_;
  bool failed_ = false;
};

/// One text in an engine's cache. It keeps that cache from one request to the next, and must not
/// outlive the engine. See `Scheduler` for what its functions do.
class Sequence {
 public:
  explicit Sequence(Engine& engine) : Sequence(engine.scheduler_, engine.scheduler_.open()) {}
  Sequence(Sequence&& other) noexcept
      : scheduler_(std::exchange(other.scheduler_, nullptr)), id_(other.id_) {}
  ~Sequence() {
    if (scheduler_ != nullptr) scheduler_->close(id_);
  }

  Sequence fork() const { return {*scheduler_, scheduler_->fork(id_)}; }
  int start(Request request) { return scheduler_->start(id_, std::move(request)); }
  void stop(int keep = kNoLimit) { scheduler_->stop(id_, keep); }
  int cached() const { return scheduler_->cached(id_); }
  const Transcript& transcript() const { return scheduler_->transcript(id_); }
  /// As events name it.
  SequenceId id() const { return id_; }

 private:
  Sequence(Scheduler& scheduler, SequenceId id) : scheduler_(&scheduler), id_(id) {}

  Scheduler* scheduler_;
  SequenceId id_;
};

}  // namespace quern
