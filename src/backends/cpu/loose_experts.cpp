#include "backends/cpu/loose_experts.h"

namespace quern::cpu {

LooseExperts::LooseExperts(const Plan& plan, const Experts& op)
    : tensors_{&plan[op.weights.gate], &plan[op.weights.up], &plan[op.weights.down]},
      homes_(tensors_[0]->shape.groups) {
  const std::array adjustments = {op.weights.gate_adjustment, op.weights.up_adjustment,
                                  op.weights.down_adjustment};
  std::array<Affine, kMatrices> affines{};
  for (int i = 0; i < kMatrices; ++i) {
    matrices_[i] = Matrix(tensors_[i]->format, tensors_[i]->shape, homes_.data(), offsets_[i]);
    offsets_[i + 1] = offsets_[i] + matrices_[i].group_bytes();
    if (const auto& bias = adjustments[i].bias) biases_[i] = plan[*bias].floats();
    if (const auto& scale = adjustments[i].scale) scales_[i] = plan[*scale].floats();
    affines[i] = {&matrices_[i], biases_[i], scales_[i]};
  }
  gated_ = {affines[0], affines[1], affines[2], op.weights.activation};
}

// Reads of this size keep a disk busy, and stay in a core's cache until they are packed.
int64_t LooseExperts::strips_at_once(int matrix) const {
  constexpr int64_t kReadBytes = 2 << 20;
  return std::clamp<int64_t>(kReadBytes / (kStripRows * tensors_[matrix]->row_bytes()), 1,
                             matrices_[matrix].strips());
}

int64_t LooseExperts::scratch_bytes() const {
  int64_t bytes = 0;
  for (int i = 0; i < kMatrices; ++i) {
    bytes = std::max(bytes, strips_at_once(i) * kStripRows * tensors_[i]->row_bytes());
  }
  return bytes + Source::kDirectSlack;
}

void LooseExperts::load(int expert, int matrix, Reading reading, const Memory& scratch) const {
  const Tensor& tensor = *tensors_[matrix];
  const int64_t rows = tensor.shape.rows;
  const int64_t step = strips_at_once(matrix) * kStripRows;
  for (int64_t first = 0; first < rows; first += step) {
    const int64_t count = std::min(step, rows - first);
    const uint64_t offset = tensor.offset + (expert * rows + first) * tensor.row_bytes();
    std::span stored(scratch.data(), count * tensor.row_bytes());
    if (reading == Reading::Direct) {
      stored = tensor.source->read_direct(offset, stored.size(), scratch.data());
    } else {
      tensor.source->read(offset, stored);
    }
    for (int64_t row = 0; row < count; row += kStripRows) {
      matrices_[matrix].pack_strip(&stored[row * tensor.row_bytes()], expert,
                                   (first + row) / kStripRows);
    }
  }
}

}  // namespace quern::cpu
