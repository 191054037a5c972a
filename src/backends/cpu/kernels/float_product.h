// The product of a slab of F32, F16 or BF16 weights: one sum in f32, in column order.
#pragma once

#include "backends/cpu/kernels/tiles.h"

namespace quern::cpu::QUERN_TIER {

/// A block is one column. See `QuantizedProduct` for the members.
template <Format F>
class FloatProduct {
  static constexpr int kWeightBytes = info(F).block_bytes;

 public:
  using Input = float;
  using Expanded = Column;
  static constexpr int kBlock = 1;
  static constexpr int kBlockBytes = kPanelRows * kWeightBytes;
  static constexpr int kChunkBlocks = 64;

  static void expand(const SlabBlock& block, Expanded& out) {
    out[0] = read(block, 0, 0);
    out[1] = read(block, 0, 1);
  }

  template <int Tokens>
  static void tile(const Expanded* weights, int blocks, const std::byte* const* tokens,
                   int64_t first_block, float* out) {
    float_tile<Tokens>(weights, blocks, tokens, first_block, out, kStripRows);
  }

  static void stream(SlabBlock block, int blocks, const std::byte* token, int64_t first_block,
                     float* out) {
    const auto weights = [&](int column, int vector) {
      if (vector == 0) block.prefetch_ahead(column * kBlockBytes, kBlockBytes);
      return read(block, column, vector);
    };
    add_float_products<1>(weights, blocks, &token, first_block, out, kStripRows);
  }

 private:
  static Floats read(const SlabBlock& block, int column, int vector) {
    const std::byte* from = block.at(vector, column * kBlockBytes, kWeightBytes);
    if (F == Format::F16) return load_f16(from);
    if (F == Format::BF16) return as<Floats>(load_u16(from) << 16);
    return load<Floats>(from);
  }
};

}  // namespace quern::cpu::QUERN_TIER
