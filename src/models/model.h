#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/report.h"
#include "gguf/file.h"
#include "plan/plan.h"

namespace quern::models {

/// A language model as a plan: tokens in, logits out, and `Sample` last.
struct Model {
  std::string architecture;
  int layers = 0;
  int trained_context = 0;
  Plan plan;
  std::vector<size_t> layer_starts;  ///< the first operation of each

  ValueId logits() const { return plan.outputs.front(); }
  int vocabulary() const { return plan[logits()].width; }
};

/// The values of `general.architecture` that `describe` knows.
std::vector<std::string_view> architectures();

/// Checks a file's metadata against its tensors and records its plan. Reads no weight matrix.
Model describe(const gguf::File& file, const Reporter& reporter = {});

}  // namespace quern::models
