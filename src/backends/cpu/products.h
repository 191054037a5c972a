#pragma once

#include <span>

#include "backends/cpu/activations.h"

namespace quern::cpu {

/// Where a product goes: `out = residual + scale × (product + bias)`.
struct Destination {
  Rows<> out;
  std::span<const float> bias;  ///< may be empty
  Rows<const float> residual;   ///< may be empty
  float scale = 1;
};

struct Target {
  const Matrix* matrix;
  Destination destination;
};

struct GatedMatrices {
  const Matrix& gate;
  const Matrix& up;
  const Matrix& down;
  Activation activation;
};

struct Choices {
  Rows<const int32_t> ids;
  Rows<const float> weights;
};

/// The operations that read matrices, spread over threads a strip at a time.
class Products {
 public:
  Products(const Kernels& kernels, ThreadPool& pool)
      : kernels_(kernels), pool_(pool), activations_(kernels.products, pool) {}

  /// These make room, so that running allocates nothing.
  void reserve(const Matrix& matrix, int64_t tokens);
  void reserve(const GatedMatrices& matrices, int64_t tokens, int64_t slots);

  void linear(Rows<const float> in, std::span<const Target> targets);
  void ffn(Rows<const float> in, const GatedMatrices& matrices, const Destination& destination);
  void experts(Rows<const float> in, const Choices& choices, const GatedMatrices& matrices,
               const Destination& destination);

 private:
  /// `activation(gate x) · up x`, for each place of the grouping.
  Rows<const float> hidden(Rows<const float> in, const GatedMatrices& matrices);
  /// Adds up each token's slots for `count` strips, whose results are in `results_`.
  void combine(int64_t first_strip, int64_t count, const Choices& choices,
               const Destination& destination);

  const Kernels& kernels_;
  ThreadPool& pool_;
  Grouping grouping_;
  Activations activations_;
  Memory hidden_;
  Memory results_;  ///< the experts', as [strip][place][kStripRows]
};

}  // namespace quern::cpu
