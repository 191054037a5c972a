// Walks a strip for any format, and quantizes activations.
#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/float_product.h"
#include "backends/cpu/kernels/quantized_product.h"
#include "backends/cpu/kernels/rounding.h"

namespace quern::cpu::QUERN_TIER {
namespace {

using Tokens = std::span<const std::byte* const>;

/// Up to this many tokens, memory is the limit, and weights go straight from it into registers.
constexpr int kStreamTokens = 4;

void prefetch(const std::byte* from, int bytes) {
  for (int line = 0; line < bytes; line += kLine) __builtin_prefetch(from + line);
}

/// For more tokens, arithmetic is the limit: expand a chunk of the strip once, and run all tokens
/// over it. The next chunk and the next tile's activations are fetched meanwhile, a few lines
/// between tiles.
template <typename Product>
QUERN_KERNEL void multiply_many(const Strip& strip, Tokens tokens, float* out) {
  constexpr int kInputBytes = sizeof(typename Product::Input);
  constexpr int kTileTokens = Product::kTileTokens;
  const int64_t blocks = strip.columns / Product::kBlock;
  const int tiles = ceil_div<int>(tokens.size(), kTileTokens);
  typename Product::Expanded expanded[kStripSlabs][Product::kChunkBlocks];

  for (int64_t first = 0; first < blocks; first += Product::kChunkBlocks) {
    const int count = std::min<int64_t>(Product::kChunkBlocks, blocks - first);
    const std::byte* panels = strip.panels + first * Product::kBlockBytes;
    for_each_slab(panels, strip.panel_stride, [&](SlabBlock block, int slab) {
      for (int i = 0; i < count; ++i, block.advance(Product::kBlockBytes)) {
        Product::expand(block, expanded[slab][i]);
      }
    });

    const std::byte* upcoming = panels + count * Product::kBlockBytes;
    const int share = round_up(ceil_div(count * Product::kBlockBytes, tiles), kLine);
    for_each_tile<kTileTokens / 2, kTileTokens>(tokens.size(), [&](int token, auto tile_tokens) {
#pragma GCC unroll 1
      for (int slab = 0; slab < kStripSlabs; ++slab) {
        for (int panel = slab; panel < kStripPanels; panel += kStripSlabs) {
          prefetch(upcoming + panel * strip.panel_stride, share);
        }
        for (int i = slab; i < kTileTokens; i += kStripSlabs) {
          const size_t next = token + tile_tokens + std::min<size_t>(i, tokens.size() - 1);
          const bool wraps = next >= tokens.size();
          prefetch(tokens[wraps ? next - tokens.size() : next] +
                       (wraps ? first + count : first) * kInputBytes,
                   count * kInputBytes + kLine);
        }
        Product::template tile<tile_tokens>(expanded[slab], count, &tokens[token], first,
                                            out + token * kStripRows + slab * kSlabRows);
      }
      upcoming += share;
    });
  }
}

template <Format F>
QUERN_KERNEL void multiply(const Strip& strip, Tokens tokens, float* out) {
  using Product = std::conditional_t<is_float(F), FloatProduct<F>, QuantizedProduct<F>>;
  std::fill_n(out, tokens.size() * kStripRows, 0.0F);
  if (tokens.size() <= kStreamTokens) {
    with_constant<1, kStreamTokens>(tokens.size(), [&](auto count) {
      Product::template stream<count>(strip, tokens.data(), out);
    });
  } else {
    multiply_many<Product>(strip, tokens, out);
  }
}

template <int Block>
QUERN_KERNEL void quantize(std::span<const float> row, Quantized<Block>* out) {
  for (size_t first = 0; first < row.size(); first += Block, ++out) {
    out->scale = round_to_bytes<Block>(&row[first], out->codes);
    for (int unit = 0; unit < Block / 32; ++unit) {
      int16_t halves[2] = {};
      for (int half = 0; half < 2; ++half) {
#pragma GCC unroll 1
        for (int i = 0; i < 16; ++i) halves[half] += out->codes[32 * unit + 16 * half + i];
        if (Block > 32) out->sums_of_16[paired(2 * unit + half)] = halves[half];
      }
      out->sums_of_32[paired(unit)] = halves[0] + halves[1];
      out->centres[unit] = -8 * (halves[0] + halves[1]);
    }
  }
}

template <size_t... Index>
constexpr auto all_formats(std::index_sequence<Index...>) {
  return std::array<Multiply, kFormats.size()>{multiply<kFormats[Index].format>...};
}

}  // namespace

constexpr ProductKernels kProducts = {all_formats(std::make_index_sequence<kFormats.size()>()),
                                      quantize<32>, quantize<256>};

}  // namespace quern::cpu::QUERN_TIER
