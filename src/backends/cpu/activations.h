#pragma once

#include <array>
#include <span>

#include "backends/cpu/grouping.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/matrix.h"
#include "backends/cpu/memory.h"

namespace quern::cpu {

/// The input of one or more products, quantized once for each block width that they use.
class Activations {
 public:
  Activations(const ProductKernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  /// Makes room for `rows` inputs of `matrix`.
  void reserve(const Matrix& matrix, int64_t rows);

  void set(Rows<const float> rows);
  /// Readies the rows for `matrix`, on all threads.
  void prepare(const Matrix& matrix);

  /// The one product: sets `out[batch.count][kStripRows]` to a strip of the batch's group times the
  /// batch's rows. Place p takes row `row_at[p]`, or row p if that is empty. For any thread.
  void multiply(const Matrix& matrix, int64_t strip, Batch batch, std::span<const int> row_at,
                float* out) const;

 private:
  template <int Block>
  struct Form {
    Memory memory;
    Rows<Quantized<Block>> rows;
  };

  template <int Block>
  void quantize(Form<Block>& form, void (*kernel)(std::span<const float>, Quantized<Block>*));

  const ProductKernels& kernels_;
  ThreadPool& pool_;
  Rows<const float> floats_;
  Form<32> narrow_;
  Form<256> wide_;
};

}  // namespace quern::cpu
