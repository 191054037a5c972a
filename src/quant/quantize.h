#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "quant/format.h"
#include "quant/tensor.h"

namespace quern {

/// True for the floats, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K and Q6_K.
bool can_quantize(Format format);

/// Rounds whole blocks of `weights` to `format`, to the same bytes on every machine. Refuses a
/// weight that is not finite, or that is too large for the format: beyond f16's range for all
/// formats but F32 and BF16.
void quantize(Format format, std::span<const float> weights, std::byte* blocks);
std::vector<std::byte> quantize(Format format, std::span<const float> weights);

/// Fills `out` with the weights of `tensor` from `first_weight` on, as whole blocks of `format`.
/// In the tensor's own format they are checked and copied. Errors name the tensor.
void read_as(Format format, const Tensor& tensor, int64_t first_weight, std::span<std::byte> out,
             ThreadPool& pool);

}  // namespace quern
