#include "quant/quantize.h"

#include <algorithm>
#include <array>
#include <cassert>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/half.h"
#include "base/numbers.h"
#include "base/report.h"
#include "quant/pack.h"
#include "quant/search.h"
#include "quant/unpack.h"

namespace quern {
namespace {

constexpr int64_t kTaskWeights = 64 * kChunk;

float largest_weight(Format format) {
  if (format == Format::F32) return FLT_MAX;
  return format == Format::BF16 ? from_bf16(0x7F7F) : kMaxF16;
}

void check_range(Format format, std::span<const float> weights) {
  const float limit = largest_weight(format);
  const auto outside = [limit](float weight) { return !(std::abs(weight) <= limit); };
  if (std::ranges::count_if(weights, outside) == 0) return;  // unlike a search, this vectorizes
  const float weight = *std::ranges::find_if(weights, outside);
  require(std::isfinite(weight), "a weight is {}; the source is damaged", weight);
  fail("a weight of {} is too large for {}; use bf16 or f32", weight, info(format).name);
}

template <uint16_t Narrow(float)>
void narrow(std::span<const float> weights, std::byte* out) {
  for (size_t i = 0; i < weights.size(); ++i) {
    const uint16_t bits = Narrow(weights[i]);
    std::memcpy(out + sizeof bits * i, &bits, sizeof bits);
  }
}

void read_piece(Format format, const Tensor& tensor, int64_t first, int64_t count, std::byte* out) {
  std::array<std::byte, kTaskWeights * sizeof(float)> stored;
  std::array<float, kTaskWeights> buffer;
  const std::span weights(buffer.data(), count);
  const std::span bytes(format == tensor.format ? out : stored.data(),
                        byte_size(tensor.format, count));
  tensor.source->read(tensor.offset + byte_size(tensor.format, first), bytes);
  dequantize(tensor.format, bytes.data(), weights);
  if (format == tensor.format) {
    check_range(Format::F32, weights);
  } else {
    quantize(format, weights, out);
  }
}

}  // namespace

bool can_quantize(Format format) { return is_float(format) || can_pack(format); }

void quantize(Format format, std::span<const float> weights, std::byte* blocks) {
  require(can_quantize(format), "there is no quantizer for {}", info(format).name);
  assert(weights.size() % info(format).scheme.block == 0);
  check_range(format, weights);
  if (format == Format::F32) {
    std::ranges::copy(std::as_bytes(weights), blocks);
  } else if (format == Format::F16) {
    narrow<to_f16>(weights, blocks);
  } else if (format == Format::BF16) {
    narrow<to_bf16>(weights, blocks);
  } else {
    for (size_t first = 0; first < weights.size(); first += kChunk) {
      const int count = std::min<size_t>(kChunk, weights.size() - first);
      std::array<float, kChunk> chunk{};
      std::copy_n(&weights[first], count, chunk.begin());
      pack(format, search(info(format).scheme, chunk), count, blocks + byte_size(format, first));
    }
  }
}

std::vector<std::byte> quantize(Format format, std::span<const float> weights) {
  std::vector<std::byte> blocks(byte_size(format, std::ssize(weights)));
  quantize(format, weights, blocks.data());
  return blocks;
}

void read_as(Format format, const Tensor& tensor, int64_t first_weight, std::span<std::byte> out,
             ThreadPool& pool) {
  const int64_t weights = std::ssize(out) / info(format).block_bytes * info(format).scheme.block;
  try {
    pool.for_each(ceil_div(weights, kTaskWeights), [&](int64_t task, int) {
      const int64_t first = task * kTaskWeights;
      read_piece(format, tensor, first_weight + first, std::min(kTaskWeights, weights - first),
                 &out[byte_size(format, first)]);
    });
  } catch (const Error& error) {
    fail("tensor {}: {}", quote(tensor.name), error.what());
  }
}

}  // namespace quern
