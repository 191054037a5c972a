// Linear layers, feed-forward blocks and experts, as launches of the product kernels.
//
// What can change a bit of a result (the arithmetic, and the splits of a row) follows from the
// weights' shapes and the phase alone. The number of tokens decides only among kernels with the
// same bits.
#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "backends/cuda/kernels.h"
#include "backends/cuda/weights.h"

namespace quern::cuda {

enum class Phase : uint8_t { Prompt, Generation };

/// Each expert's places are filled up to whole octets.
constexpr int64_t most_places(int64_t slots, int64_t experts) {
  return slots + std::min(slots, experts) * (kOctet - 1);
}

constexpr int64_t most_tiles(int64_t slots, int64_t experts, int width) {
  return (slots + std::min(slots, experts) * (width - 1)) / width;
}

/// Each slot's result is the row at its place.
struct SlotResults {
  Rows rows;
  const int* places;  ///< null if the rows are in slot order
};

/// One that has yet to be made.
struct OpenChoice {
  Choice choice;
  bool settled;  ///< other kernels have come after its scores
};

class Products {
 public:
  explicit Products(Queue& queue) : queue_(queue) {}

  void reserve(Supply& memory, const Matrix& matrix, int64_t rows);
  /// For `indexed`.
  void reserve(Supply& memory, const Matrix& matrix, int64_t rows, int slots);
  void reserve_heads(Supply& memory, const Matrix& matrix, int64_t rows);
  /// `slots` is 0 for a dense block.
  void reserve(Memory& memory, const GatedTargets& targets, int64_t rows, int slots);

  void linear(Phase phase, const Operand& in, std::span<const Target> targets);
  /// See `HeadLinear`.
  void heads(Phase phase, Rows in, const Matrix& matrix, int passed, Rows out);
  /// The last of `targets` has its rows.
  void ffn(Phase phase, const Operand& in, const GatedTargets& targets);
  /// `mixing` lacks only its results and their places.
  void experts(Phase phase, const Operand& in, const GatedTargets& targets, Mixing mixing,
               const std::optional<OpenChoice>& choice);
  /// Multiplies each slot by its expert. `in` has a row for each token, or one for each slot.
  SlotResults indexed(Phase phase, Rows in, const Matrix& matrix, const Slots& slots);

 private:
  /// A product that lacks only its operand and targets.
  Product arrange(Phase phase, std::span<const Matrix> matrices, const Operand& in,
                  Slots slots) const;
  void multiply(Phase phase, Product product, const Staging& staging,
                std::span<const Target> targets);
  /// Once the operand is staged.
  void launch(Phase phase, Product& product, std::span<const Target> targets, int slots);
  /// Returns the operand of the down matrix.
  Staging gate(Phase phase, const Product& product, const Operand& in, const GatedTargets& targets);

  Queue& queue_;
  Staged staged_;
  Grouping grouping_;
  float* hidden_ = nullptr;
  float* up_ = nullptr;
  float* results_ = nullptr;
};

}  // namespace quern::cuda
