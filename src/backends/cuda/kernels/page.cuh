// How one head's keys, or values, lie in a page: as the cores that tensor cores read.
//
//   f16:   [8 positions][8 dimensions][position][dimension]
//   q8_0:  the same in bytes, then an f16 scale for [position][32 dimensions]
//
// Values are always finite, so that a position which a query does not see adds exactly nothing,
// whatever an earlier sequence left there. A NaN among them is kept in the key instead.
#pragma once

#include "backends/cuda/kernels/tensor_cores.cuh"

namespace quern::cuda {

/// q8_0 reaches 127 times as far as f16, so it is read as this much less.
constexpr float kQ8Shrink = 128;

/// Eight dimensions of a position are a piece.
QUERN_DEVICE int piece_index(int dim, int position, int eighth) {
  return position / 8 * dim + eighth * 8 + position % 8;
}

QUERN_DEVICE int q8_scale_byte(int dim, int position, int eighth) {
  return kPageTokens * dim + 2 * (position * (dim / 32) + eighth / 4);
}

QUERN_DEVICE uint4 widen_q8(uint2 codes, half scale) {
  const auto pair = [&](uint32_t word, uint32_t selector) {
    const half2 biased = halves_of(__byte_perm(word ^ 0x80808080, 0x64646464, selector));
    const half2 shrunk = __hfma2(biased, __float2half2_rn(1 / kQ8Shrink),
                                 __float2half2_rn(-(1024 + 128) / kQ8Shrink));
    return bits_of(__hmul2_rn(shrunk, __half2half2(scale)));
  };
  return {pair(codes.x, 0x4140), pair(codes.x, 0x4342), pair(codes.y, 0x4140),
          pair(codes.y, 0x4342)};
}

/// A block starts to bring keys or values into shared memory, as f16.
template <int kDim, int kThreads>
QUERN_DEVICE void fetch_part(std::byte* to, const std::byte* part, bool q8) {
  constexpr int kPieces = kPageTokens * kDim / 8;
  if (q8) {
#pragma unroll 4
    for (int piece = threadIdx.x; piece < kPieces; piece += kThreads) {
      const int at = q8_scale_byte(kDim, piece / kDim * 8 + piece % 8, piece % kDim / 8);
      as<uint4>(to + 16 * piece) =
          widen_q8(__ldcg(&as<uint2>(part + 8 * piece)), __ldcg(&as<half>(part + at)));
    }
    return;
  }
#pragma unroll
  for (int first = 0; first < kPieces; first += kThreads) {
    const int piece = first + threadIdx.x;
    if (kPieces % kThreads != 0 && piece >= kPieces) continue;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to + 16 * piece)),
                 "l"(part + 16 * piece)
                 : "memory");
  }
}

QUERN_DEVICE void close_fetch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kLeftRunning>
QUERN_DEVICE void await_fetches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLeftRunning) : "memory");
}

/// A NaN becomes a number too.
QUERN_DEVICE float saturated(float x, float most) { return fminf(fmaxf(x, -most), most); }

/// A warp writes a head of `dim` floats into a page, and each lane returns its piece as
/// `fetch_part` will read it. With `spoil`, that is NaN.
QUERN_DEVICE uint4 store_head(const float* head, int dim, std::byte* part, bool q8, int position,
                              bool spoil) {
  const int eighth = lane_id();
  const bool real = eighth < dim / 8;
  const int piece = piece_index(dim, position, eighth);
  float x[8];
  float peak = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    x[i] = real ? head[8 * eighth + i] : 0;
    peak = fmaxf(peak, fabsf(x[i]));
  }
  if (!q8) {
    const auto pair = [&](int i) {
      return bits_of(
          __floats2half2_rn(spoil ? NAN : saturated(x[i], kMaxF16), saturated(x[i + 1], kMaxF16)));
    };
    const uint4 halves = {pair(0), pair(2), pair(4), pair(6)};
    if (real) as<uint4>(part + 16 * piece) = halves;
    return halves;
  }
  const half scale =
      __float2half_rn(spoil ? NAN : fminf(across_lanes<4>(peak, Max()) / 127, kMaxF16));
  const float inverse = __half2float(scale) > 0 ? 1 / __half2float(scale) : 0;
  uint32_t codes[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    codes[i / 4] |= (__float2int_rn(saturated(x[i] * inverse, 127)) & 255) << i % 4 * 8;
  }
  if (real) as<uint2>(part + 8 * piece) = {codes[0], codes[1]};
  if (real && eighth % 4 == 0) as<half>(part + q8_scale_byte(dim, position, eighth)) = scale;
  return widen_q8({codes[0], codes[1]}, scale);
}

/// Calls `body(std::integral_constant<int, dim>)`.
void with_dim(int dim, const auto& body) {
  if (dim == 64) return body(std::integral_constant<int, 64>());
  if (dim == 128) return body(std::integral_constant<int, 128>());
  body(std::integral_constant<int, kMostHeadDim>());
}

}  // namespace quern::cuda
