// Makes a row of activations ready for tensor cores.
//
// The row is multiplied by a power of two that puts its largest element just under 2^11, so that
// neither an element nor a sum of 16 overflows f16. The inverse, and the division of a norm, are
// applied to the product's results. One chunk of an octet of tokens lies in one of two orders:
//
//   mma:    [32 columns][token][lane t: its four pairs]   [token][lane t: two pairs of sums]
//   wgmma:  [16 columns][token][16 f16]                   [token][16 sums]
//
// In the second, tokens 4 to 7 have their halves swapped, as `wgmma` wants it. In both, a token
// writes whole sectors of 32 bytes.
#pragma once

#include "backends/cuda/kernels/tensor_cores.cuh"

namespace quern::cuda {

constexpr int kOctetBytes = kOctet * kStagedBytes;

/// A lane's four pairs of columns.
struct Eight {
  float2 pairs[4];
};

/// The most warps of a block that stages a row.
constexpr int kStagingWarps = 28;

struct MmaOrder {
  /// Chunks that a warp reads at once. Few rows are done soonest by many warps.
  static constexpr int kAtOnce = 2;

  QUERN_DEVICE static Eight read(const float* row, int chunk, int pitch) {
    Eight x;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = chunk * kChunk + lane_id() / 4 * 32 + lane_id() % 4 * 2 + 8 * i;
      x.pairs[i] = column < pitch ? as<float2>(row + column) : float2{};
    }
    return x;
  }

  /// From the sums of a lane's first and last two pairs, the sum of 16 that it writes.
  QUERN_DEVICE static float sum_of_16(float first, float last) {
    const bool odd = lane_id() % 2 != 0;
    const float half = (odd ? last : first) + __shfl_xor_sync(kAllLanes, odd ? first : last, 1);
    return half + __shfl_xor_sync(kAllLanes, half, 2);
  }

  /// Into a chunk that `tokens` tokens share.
  QUERN_DEVICE static void write(uint4 pairs, half sum, std::byte* chunk, int token,
                                 int tokens = kOctet) {
    const int unit = lane_id() / 4;
    const int t = lane_id() % 4;
    as<uint4>(chunk + (unit * tokens + token) * 64 + t * 16) = pairs;
    const int at = unit % 4 * 8 + unit / 4 * 4 + t * 2;
    if (t < 2) as<half>(chunk + 2 * kChunk * tokens + token * 32 + at) = sum;
  }
};

struct WgmmaOrder {
  static constexpr int kAtOnce = 4;
  static constexpr int kStepBytes = kOctet * 32;

  QUERN_DEVICE static Eight read(const float* row, int chunk, int pitch) {
    const int column = chunk * kChunk + 8 * lane_id();
    const float4 low = column < pitch ? as<float4>(row + column) : float4{};
    const float4 high = column < pitch ? as<float4>(row + column + 4) : float4{};
    return {{{low.x, low.y}, {low.z, low.w}, {high.x, high.y}, {high.z, high.w}}};
  }

  QUERN_DEVICE static float sum_of_16(float first, float last) {
    return across_lanes<2>(first + last, Sum());
  }

  QUERN_DEVICE static void write(uint4 pairs, half sum, std::byte* chunk, int token) {
    const int lane = lane_id();
    const auto at = [&](int step, int byte) {
      return chunk + step * kStepBytes + token * 32 + (byte ^ token / 4 * 16);
    };
    as<uint4>(at(lane / 2, lane % 2 * 16)) = pairs;
    if (lane % 2 == 0) as<half>(at(kChunk / 16, lane)) = sum;
  }
};

/// A warp's chunks `first`, `first + stride` and so on, all read at once. A norm's weights take as
/// many registers as the row does.
template <typename Order, bool kNorm>
struct Batch {
  static constexpr int kChunks = Order::kAtOnce / (kNorm ? 2 : 1);

  Eight chunks[kChunks];

  /// Returns the sum of the squares.
  QUERN_DEVICE float read(const Operand& operand, int row, int first, int stride) {
    const int pitch = operand.rows.pitch();
    Eight weights[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      chunks[i] = Order::read(operand.rows[row], first + i * stride, pitch);
      if constexpr (kNorm) weights[i] = Order::read(operand.norm, first + i * stride, pitch);
    }
    float squares = 0;
    if constexpr (kNorm) {
#pragma unroll
      for (int i = 0; i < 4 * kChunks; ++i) {
        float2& x = chunks[i / 4].pairs[i % 4];
        const float2 weight = weights[i / 4].pairs[i % 4];
        squares = fmaf(x.y, x.y, fmaf(x.x, x.x, squares));
        x = {x.x * weight.x, x.y * weight.y};
      }
    }
    return squares;
  }

  QUERN_DEVICE float peak() const {
    float peak = 0;
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
      const float2 x = chunks[i / 4].pairs[i % 4];
      peak = fmaxf(peak, fmaxf(fabsf(x.x), fabsf(x.y)));
    }
    return peak;
  }

  template <typename Write>
  QUERN_DEVICE void narrow(int index, float factor, const Write& write) const {
    uint32_t pairs[4];
    float sums[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 x = chunks[index].pairs[i];
      const half2 pair = __floats2half2_rn(x.x * factor, x.y * factor);
      pairs[i] = bits_of(pair);
      sums[i] = __low2float(pair) + __high2float(pair);
    }
    write(uint4{pairs[0], pairs[1], pairs[2], pairs[3]},
          __float2half_rn(Order::sum_of_16(sums[0] + sums[1], sums[2] + sums[3])));
  }
};

/// A block stages a row, calls `write(chunk, pairs, sum)` from every lane, and returns the row's
/// scale. Warps beyond the row's chunks change no bit.
template <typename Order, bool kNorm, typename Write>
QUERN_DEVICE float stage_row(const Operand& operand, int row, int warps, const Write& write) {
  Batch<Order, kNorm> batch;
  const int chunks = ceil_div(operand.rows.width, int{kChunk});
  const int round = batch.kChunks * warps;
  float peak = 0;
  float squares = 0;
  int first = warp_id() - round;
#pragma unroll 1
  do {
    first += round;
    if (first >= chunks) break;
    squares += batch.read(operand, row, first, warps);
    peak = fmaxf(peak, batch.peak());
  } while (first + round < chunks);

  __shared__ uint32_t peaks[kWarp];
  __shared__ float all_squares[kWarp];
  const uint32_t warp_peak = __reduce_max_sync(kAllLanes, __float_as_uint(peak));
  if constexpr (kNorm) squares = across_lanes(squares, Sum());
  if (lane_id() == 0) peaks[warp_id()] = warp_peak;
  if (kNorm && lane_id() == 0) all_squares[warp_id()] = squares;
  __syncthreads();
  const uint32_t row_peak = __reduce_max_sync(kAllLanes, lane_id() < warps ? peaks[lane_id()] : 0);
  const int exponent = max(int(row_peak >> 23) - 10, 1);

  // Backwards, since the last batch is still at hand.
#pragma unroll 1
  while (true) {
#pragma unroll
    for (int i = 0; i < batch.kChunks; ++i) {
      const int chunk = first + i * warps;
      if (chunk >= chunks) break;
      batch.narrow(i, __uint_as_float((254 - exponent) << 23),
                   [&](uint4 pairs, half sum) { write(chunk, pairs, sum); });
    }
    if ((first -= round) < 0) break;
    batch.read(operand, row, first, warps);
  }

  const float scale = __uint_as_float(exponent << 23);
  if constexpr (!kNorm) return scale;
  squares = across_lanes(lane_id() < warps ? all_squares[lane_id()] : 0, Sum());
  return scale * rsqrtf(__fdividef(squares, operand.rows.width) + operand.epsilon);
}

/// A norm's weights are seldom still in L2.
QUERN_DEVICE void prefetch_norm(const Operand& operand) {
  if (operand.norm != nullptr && (blockIdx.x | blockIdx.y | blockIdx.z | warp_id()) == 0) {
    prefetch(operand.norm, operand.rows.pitch() * sizeof(float));
  }
}

QUERN_DEVICE std::byte* staged_chunk(const Staged& staged, int chunk, unsigned place) {
  return staged.data + (int64_t{chunk} * staged.octets + place / kOctet) * kOctetBytes;
}

}  // namespace quern::cuda
