// Where each format keeps its numbers. The comment on a function lists the fields of one block.
#include "quant/unpack.h"

#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstring>

#include "base/half.h"

namespace quern {
namespace {

using Bytes = const uint8_t* __restrict;
using Codes = uint8_t* __restrict;

template <typename T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

/// Reads fields of `Bits` bits from `Bytes` bytes that come in runs of `Run`: first the lowest
/// field of each byte in a run, then the next. Fields for `Shift` above 0 join the codes there.
template <int Bits, int Run, int Count, int Shift = 0>
void spread(Bytes in, Codes out) {
  for (int run = 0; run < Count; run += Run) {
#pragma GCC unroll 8
    for (int bit = 0; bit < 8; bit += Bits, out += Run) {
      for (int i = 0; i < Run; ++i) {
        const uint8_t field = in[run + i] >> bit & ((1 << Bits) - 1);
        out[i] = Shift == 0 ? field : out[i] | field << Shift;
      }
    }
  }
}

/// Adds bit i of 32 to code i as its fifth bit.
void add_fifth_bits(Bytes in, Codes codes) {
  for (int i = 0; i < 4; ++i) {
    const uint64_t one_each = in[i] * 0x0101010101010101ULL & 0x8040201008040201ULL;
    const uint64_t fifths = (one_each + 0x7F7F7F7F7F7F7F7FULL) >> 3 & 0x1010101010101010ULL;
    const uint64_t joined = load<uint64_t>(codes + 8 * i) | fifths;
    std::memcpy(codes + 8 * i, &joined, sizeof joined);
  }
}

/// scale, [offset to add], [32 fifth bits], 32 nibbles or signed bytes
void unpack_small_block(const Scheme& scheme, Bytes in, int block, Unpacked& out) {
  out.block_scales[block] = scheme.power_of_two ? *in : load<uint16_t>(in);
  in += scheme.power_of_two ? 1 : 2;
  if (scheme.offsets) {
    out.block_offsets[block] = load<uint16_t>(in) ^ 0x8000;
    in += 2;
  }
  Codes codes = &out.codes[32 * block];
  if (scheme.code_bits == 8) {
    for (int i = 0; i < 32; ++i) codes[i] = in[i] ^ 0x80;
  } else if (scheme.code_bits == 5) {
    spread<4, 16, 16>(in + 4, codes);
    add_fifth_bits(in, codes);
  } else {
    spread<4, 16, 16>(in, codes);
  }
}

/// 16 × (scale nibble, offset nibble), 256 two-bit codes, scale, offset
void unpack_q2_k(Bytes in, Unpacked& out) {
  for (int i = 0; i < 16; ++i) {
    out.group_scales[i] = in[i] & 15;
    out.group_offsets[i] = in[i] >> 4;
  }
  spread<2, 32, 64>(in + 16, out.codes.data());
  out.block_scales[0] = load<uint16_t>(in + 80);
  out.block_offsets[0] = load<uint16_t>(in + 82);
}

/// 256 third bits, 256 two-bit codes, 16 six-bit scales, scale
void unpack_q3_k(Bytes in, Unpacked& out) {
  spread<2, 32, 64>(in + 32, out.codes.data());
  spread<1, 32, 32, 2>(in, out.codes.data());
  spread<4, 8, 8>(in + 96, out.group_scales.data());
  spread<2, 4, 4, 4>(in + 104, out.group_scales.data());
  out.block_scales[0] = load<uint16_t>(in + 108);
}

/// The 16 bytes that open Q4_K and Q5_K: scale, offset, 8 six-bit scales and 8 six-bit offsets
void unpack_k_header(Bytes in, Unpacked& out) {
  out.block_scales[0] = load<uint16_t>(in);
  out.block_offsets[0] = load<uint16_t>(in + 2);
  const auto nibbles = load<uint32_t>(in + 12);
  const auto join = [](uint32_t first, uint32_t low, Codes to) {
    const uint32_t last = (low & 0x0F0F0F0F) | (first >> 2 & 0x30303030);
    const uint64_t all = (first & 0x3F3F3F3F) | uint64_t{last} << 32;
    std::memcpy(to, &all, sizeof all);
  };
  join(load<uint32_t>(in + 4), nibbles, out.group_scales.data());
  join(load<uint32_t>(in + 8), nibbles >> 4, out.group_offsets.data());
}

/// header, 256 nibbles
void unpack_q4_k(Bytes in, Unpacked& out) {
  unpack_k_header(in, out);
  spread<4, 32, 128>(in + 16, out.codes.data());
}

/// header, 256 fifth bits, 256 nibbles
void unpack_q5_k(Bytes in, Unpacked& out) {
  unpack_k_header(in, out);
  spread<4, 32, 128>(in + 48, out.codes.data());
  spread<1, 32, 32, 4>(in + 16, out.codes.data());
}

/// 256 nibbles, 256 high pairs of bits, 16 signed scales, scale
void unpack_q6_k(Bytes in, Unpacked& out) {
  spread<4, 64, 128>(in, out.codes.data());
  spread<2, 32, 64, 4>(in + 128, out.codes.data());
  for (int i = 0; i < 16; ++i) out.group_scales[i] = in[192 + i] ^ 0x80;
  out.block_scales[0] = load<uint16_t>(in + 208);
}

/// scale, 8 high pairs of scale bits, 8 scale nibbles, 256 nibbles
void unpack_iq4_xs(Bytes in, Unpacked& out) {
  out.block_scales[0] = load<uint16_t>(in);
  spread<4, 1, 4>(in + 4, out.group_scales.data());
  spread<2, 1, 2, 4>(in + 2, out.group_scales.data());
  spread<4, 16, 128>(in + 8, out.codes.data());
}

}  // namespace

void unpack(Format format, const std::byte* blocks, int weights, Unpacked& out) {
  assert(!is_float(format) && weights <= kChunk);
  const auto* in = reinterpret_cast<const uint8_t*>(blocks);
  switch (format) {
    case Format::Q2_K: return unpack_q2_k(in, out);
    case Format::Q3_K: return unpack_q3_k(in, out);
    case Format::Q4_K: return unpack_q4_k(in, out);
    case Format::Q5_K: return unpack_q5_k(in, out);
    case Format::Q6_K: return unpack_q6_k(in, out);
    case Format::IQ4_XS: return unpack_iq4_xs(in, out);
    default:
      for (int block = 0; block < weights / 32; ++block) {
        unpack_small_block(info(format).scheme, in + block * info(format).block_bytes, block, out);
      }
  }
}

float block_scale(const Scheme& scheme, uint16_t stored) {
  return scheme.power_of_two ? std::ldexp(1.0F, stored - 128) : from_f16(stored);
}

void dequantize(const Scheme& scheme, const Unpacked& chunk, std::span<float> out) {
  for (size_t first = 0, group = 0; first < out.size(); first += scheme.group, ++group) {
    const size_t block = first / scheme.block;
    float scale = block_scale(scheme, chunk.block_scales[block]);
    float offset = scheme.offsets ? from_f16(chunk.block_offsets[block]) : 0;
    if (scheme.scale_bits > 0) {
      scale *= static_cast<float>(chunk.group_scales[group] - scheme.scale_zero);
      if (scheme.offsets) offset *= chunk.group_offsets[group];
    }
    for (size_t i = first; i < first + scheme.group; ++i) {
      const int code = chunk.codes[i];
      const int value = scheme.family == Family::Table ? scheme.table[code] : code - scheme.zero;
      out[i] = scale * static_cast<float>(value) - offset;
    }
  }
}

void dequantize(Format format, const std::byte* blocks, std::span<float> out) {
  if (format == Format::F32) {
    std::copy_n(blocks, out.size_bytes(), std::as_writable_bytes(out).data());
  } else if (format == Format::F16) {
    for (size_t i = 0; i < out.size(); ++i) out[i] = from_f16(load<uint16_t>(blocks + 2 * i));
  } else if (format == Format::BF16) {
    for (size_t i = 0; i < out.size(); ++i) out[i] = from_bf16(load<uint16_t>(blocks + 2 * i));
  } else {
    Unpacked chunk;
    for (size_t first = 0; first < out.size(); first += kChunk) {
      const int weights = std::min<size_t>(kChunk, out.size() - first);
      unpack(format, blocks + byte_size(format, first), weights, chunk);
      dequantize(info(format).scheme, chunk, out.subspan(first, weights));
    }
  }
}

}  // namespace quern
