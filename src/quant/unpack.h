#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "quant/format.h"

namespace quern {

/// Weights that are unpacked at a time: one block of 256, or up to eight of 32.
constexpr int kChunk = 256;

/// A chunk of a quantized row, as the numbers that `Scheme` names.
struct Unpacked {
  std::array<uint8_t, kChunk> codes;
  std::array<uint8_t, 16> group_scales;   ///< as stored, before `scale_zero` is taken off
  std::array<uint8_t, 16> group_offsets;  ///< set only where the scheme has offsets
  std::array<uint16_t, 8> block_scales;   ///< f16 bits, or the byte of a power of two
  std::array<uint16_t, 8> block_offsets;  ///< f16 bits; set only where the scheme has offsets
};

/// Unpacks `weights` weights, at most a chunk and in whole blocks, of a quantized format.
void unpack(Format format, const std::byte* blocks, int weights, Unpacked& out);

/// The value of `Unpacked::block_scales[i]`.
float block_scale(const Scheme& scheme, uint16_t stored);

/// The weights of a chunk.
void dequantize(const Scheme& scheme, const Unpacked& chunk, std::span<float> out);

/// The weights of whole blocks of any format. `blocks` needs no alignment.
void dequantize(Format format, const std::byte* blocks, std::span<float> out);

}  // namespace quern
