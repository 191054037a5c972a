// Tensors that read other tensors' bytes in another order.
#pragma once

#include <cstdint>
#include <vector>

#include "quant/tensor.h"

namespace quern::hub {

/// Matrices of one shape and format, as the groups of one tensor.
Tensor stack(std::vector<Tensor> matrices);

/// The first (0) or second (1) half of the rows of each group.
Tensor half_of_rows(const Tensor& tensor, int half);

/// Within each head of `head_dim` rows, takes rows from its two halves in turn. A vector's rows
/// are its elements.
Tensor interleave_halves(const Tensor& tensor, int64_t head_dim);

bool same_bytes(const Tensor& a, const Tensor& b);

}  // namespace quern::hub
