// Where each part of a model goes, settled before any weight is read.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/site.h"

namespace quern {

/// A run of layers on one device. Plain data, which travels between ranks.
struct Part {
  /// Where a part may start or end. The embedding comes before layer 0, and the head after the
  /// last.
  struct Cut {
    size_t operation = 0;
    int layer = 0;
  };

  int rank = 0;
  bool on_gpu = false;
  Cut first;
  Cut end;
  MemoryNeed memory;
  /// If `memory` has an expert cache: all of the experts, in the host's memory or in the file.
  uint64_t experts_outside = 0;
  Site::Room room;

  bool fits() const { return memory.total() <= room.bytes; }
};

struct Fit {
  Sizing sizing;
  std::vector<Part> parts;  ///< in the order of the plan

  /// On one device, with all its weights.
  bool is_whole() const { return parts.size() == 1 && parts[0].experts_outside == 0; }
};

/// There is a site for each rank. If the model cannot fit, the parts are the least that it needs.
Fit fit_model(const models::Model& model, const LoadOptions& options, std::span<const Site> sites,
              const Reporter& reporter = {});

/// Throws, with the bytes and what would help, if a part does not fit.
void check_fit(const Fit& fit);

/// Such as "layers 0 to 47 on the GPU".
std::string name_of(const Fit& fit, const Part& part);
/// A line for each part.
std::vector<std::string> lines_of(const Fit& fit);

}  // namespace quern
