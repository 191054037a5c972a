#pragma once

#include <functional>
#include <span>

#include "backends/cpu/activations.h"

namespace quern::cpu {

/// Where a product goes: `out = residual + scale × share × product`.
struct Destination {
  Rows<> out;
  Rows<const float> residual;  ///< may be empty
  float scale = 1;
  std::span<const float> shares;  ///< one for each token, or none
};

/// `scale × (matrix × x) + bias`, with a scale and a row of biases for each group, or none.
struct Affine {
  const Matrix* matrix;
  std::span<const float> biases;
  std::span<const float> scales;
};

struct Target {
  Affine affine;
  Destination destination;
};

struct GatedMatrices {
  Affine gate;
  Affine up;
  Affine down;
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
  void reserve_heads(const Matrix& matrix, int64_t tokens, int passed);

  void linear(Rows<const float> in, std::span<const Target> targets);
  void head_linear(Rows<const float> in, const Matrix& matrix, Rows<> out);
  void ffn(Rows<const float> in, const GatedMatrices& matrices, const Destination& destination);
  void experts(Rows<const float> in, const Choices& choices, const GatedMatrices& matrices,
               const Destination& destination);

  // `experts` in two parts, for experts that are not all at hand at once.
  /// Sets the row of `out` for each slot that names an expert, and leaves the others.
  void each_slot(Rows<const float> in, Rows<const int32_t> ids, const GatedMatrices& matrices,
                 Rows<> out);
  /// Until `stop()`, each thread reads into its own cache what `each_slot` would give it of these
  /// experts' down matrices.
  void warm(const Matrix& down, std::span<const int> experts, const std::function<bool()>& stop);
  void mix(Rows<const float> results, const Choices& choices, int experts,
           const Destination& destination);

 private:
  /// `Activations::multiply`, with the scale and the bias.
  void multiply(const Affine& affine, int64_t strip, Batch batch, std::span<const int> row_at,
                float* out) const;
  /// Multiplies the rows of `in` as they are grouped, and delivers each to the same row.
  void project(Rows<const float> in, std::span<const Target> targets);
  /// `activation(gate x) · up x`, for each place of the grouping.
  Rows<const float> hidden(Rows<const float> in, const GatedMatrices& matrices);
  /// Adds up each token's slots for `count` strips, whose results are in `results_`.
  void combine(int64_t first_strip, int64_t count, const Choices& choices,
               const Destination& destination);

  const Kernels& kernels_;
  ThreadPool& pool_;
  Grouping grouping_;
  Activations activations_;
  Memory hidden_;   ///< or the parts of heads that are multiplied
  Memory results_;  ///< the experts', as [strip][place][kStripRows]
};

}  // namespace quern::cpu
