#pragma once

#include "engine/sizing.h"

namespace quern {

/// What one process has to offer. Plain data, which travels between ranks.
struct Site {
  /// In bytes that a model may take: a budget less what the process needs for itself, or else what
  /// is free less some headroom.
  struct Room {
    uint64_t bytes = 0;
    bool budgeted = false;
  };

  Room host;
  std::optional<Room> gpu;
  bool unified = false;  ///< the GPU's room is part of the host's
  bool caches_experts = false;
  bool one_arithmetic = true;
  int step_tokens = 0;  ///< the best

  uint64_t bytes() const { return gpu.value_or(host).bytes; }
};

/// `processes` share this machine.
Site survey_site(const Backend& device, const models::Model& model, const LoadOptions& options,
                 int processes, const Reporter& reporter);

}  // namespace quern
