#include "quant/tensor.h"

#include <cassert>

#include "quant/unpack.h"

namespace quern {

std::vector<float> Tensor::floats(int64_t first_row, int64_t count) const {
  std::vector<std::byte> stored(count * row_bytes());
  read_rows(first_row, stored);
  std::vector<float> values(count * shape.columns);
  dequantize(format, stored.data(), values);
  return values;
}

Tensor float_tensor(std::string name, Shape shape, std::span<const float> values) {
  assert(shape.weights() == values.size());
  const auto bytes = std::as_bytes(values);
  return {std::move(name), Format::F32, shape, memory_source({bytes.begin(), bytes.end()})};
}

}  // namespace quern
