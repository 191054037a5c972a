#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backends/reference/matrix.h"
#include "quant/tensor.h"

namespace quern::conformance {

using reference::Matrix;

/// Makes a case's data. It draws the same numbers with every standard library.
class Random {
 public:
  explicit Random(std::string_view seed);

  uint64_t bits();
  int below(int limit) { return static_cast<int>(bits() % limit); }
  float between(float low, float high);
  float sign() { return below(2) == 0 ? 1 : -1; }
  /// 0 to `count - 1`, shuffled.
  std::vector<int32_t> permutation(int count);

  Matrix uniform(int rows, int width, float amplitude = 1);
  /// Activations that lose nothing when they are quantized for a product with `format`: integers
  /// that reach ±127 in every 32 columns, times a power of two for each block. Column 0 is 1/4.
  Matrix exact(int rows, int width, Format format);
  /// Rows that overflow, underflow or divide by zero in a careless kernel, and a few plain ones.
  Matrix hard(int width);
  /// Rows with every activation at its largest magnitude, in several patterns of signs.
  Matrix extreme(int width);

  /// Random codes and scales, sized so that a product is about as large as its input.
  Tensor weights(Format format, Shape shape);
  /// Rows that combine the smallest and largest codes, group scales, offsets and block scales.
  Tensor extreme_weights(Format format, int columns);
  /// One row of numbers from `low` to `high`, in a float format.
  Tensor vector(int length, float low, float high, Format format = Format::F32);
  /// `values` as `groups` matrices, in a float format.
  Tensor tensor(const Matrix& values, int groups = 1, Format format = Format::F32);

 private:
  Tensor named(Format format, Shape shape, std::vector<std::byte> bytes);

  uint64_t key_ = 0;
  uint64_t counter_ = 0;
  int tensors_ = 0;
};

Matrix identity(int size);

/// A tensor of zeros that ends with the rows of `tail`, and takes no more memory than those.
Tensor zeros_before(const Tensor& tail, Shape shape);

}  // namespace quern::conformance
