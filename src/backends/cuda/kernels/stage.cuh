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

/// A lane's four pairs as f16, and one of the chunk's sums.
struct Narrowed {
  uint4 pairs;
  half sum;
};

/// A lane's four pairs of columns.
struct Eight {
  float2 pairs[4];

  /// Applies a norm's weights. Returns `squares` plus those of the elements as they were.
  QUERN_DEVICE float weigh(const Eight& weights, float squares = 0) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float2& x = pairs[i];
      squares = fmaf(x.y, x.y, fmaf(x.x, x.x, squares));
      x = {x.x * weights.pairs[i].x, x.y * weights.pairs[i].y};
    }
    return squares;
  }

  QUERN_DEVICE float peak() const {
    const auto of = [&](int i) { return fmaxf(fabsf(pairs[i].x), fabsf(pairs[i].y)); };
    return fmaxf(fmaxf(of(0), of(1)), fmaxf(of(2), of(3)));
  }

  template <typename Order>
  QUERN_DEVICE Narrowed narrow(float factor) const {
    uint32_t halves[4];
    float sums[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const half2 pair = __floats2half2_rn(pairs[i].x * factor, pairs[i].y * factor);
      halves[i] = bits_of(pair);
      sums[i] = __low2float(pair) + __high2float(pair);
    }
    return {{halves[0], halves[1], halves[2], halves[3]},
            __float2half_rn(Order::sum_of_16(sums[0] + sums[1], sums[2] + sums[3]))};
  }
};

/// A row's power of two.
class Shrink {
 public:
  /// From the bits of the peaks that a warp's lanes know.
  QUERN_DEVICE explicit Shrink(uint32_t peak)
      : exponent_(max(int(__reduce_max_sync(kAllLanes, peak) >> 23) - 10, 1)) {}

  QUERN_DEVICE float factor() const { return __uint_as_float((254 - exponent_) << 23); }
  QUERN_DEVICE float undo() const { return __uint_as_float(exponent_ << 23); }
  /// With the division of a norm, from the lanes' shares of the sum of the squares.
  QUERN_DEVICE float undo(const Operand& operand, float squares) const {
    const float mean = __fdividef(across_lanes(squares, Sum()), operand.rows.width);
    return undo() * rsqrtf(mean + operand.epsilon);
  }

 private:
  int exponent_;
};

/// The most warps of a block that stages a row.
constexpr int kStagingWarps = 32;

/// Two runs of four columns, `distance` apart.
QUERN_DEVICE Eight read_eight(const float* row, int column, int distance, int pitch) {
  const float* own = row + column;
  const float4 low = column < pitch ? as<float4>(own) : float4{};
  const float4 high = column + distance < pitch ? as<float4>(own + distance) : float4{};
  return {{{low.x, low.y}, {low.z, low.w}, {high.x, high.y}, {high.z, high.w}}};
}

struct MmaOrder {
  /// Chunks that a warp reads at once. Few rows are done soonest by many warps.
  static constexpr int kAtOnce = 2;

  /// Whole lines at a time, which L2 delivers more than twice as fast as the pairs in their order.
  QUERN_DEVICE static Eight read(const float* row, int chunk, int pitch) {
    return read_eight(row, chunk * kChunk + column(0), kChunk / 2, pitch);
  }

  /// Of a lane's element `i`, in a chunk.
  QUERN_DEVICE static int column(int i) { return 4 * lane_id() + i / 4 * (kChunk / 2) + i % 4; }

  /// From the sums of a lane's first and last two pairs, the sum of 16 that it writes.
  QUERN_DEVICE static float sum_of_16(float first, float last) {
    const bool odd = lane_id() % 2 != 0;
    const float half = (odd ? last : first) + __shfl_xor_sync(kAllLanes, odd ? first : last, 1);
    return half + __shfl_xor_sync(kAllLanes, half, 2);
  }

  /// Into a chunk of one token, in shared memory.
  QUERN_DEVICE static void write_lone(const Narrowed& x, std::byte* chunk) {
    write_pairs(x.pairs, chunk);
    write_sum(x.sum, chunk + 2 * kChunk);
  }

  /// Trades the pairs among a warp's lanes for `write`.
  QUERN_DEVICE static Narrowed sorted(const Narrowed& x) {
    __shared__ uint4 pairs[kStagingWarps][kWarp];
    __syncwarp();
    write_pairs(x.pairs, &as<std::byte>(pairs[warp_id()]));
    __syncwarp();
    return {pairs[warp_id()][lane_id()], x.sum};
  }

  QUERN_DEVICE static void write(const Narrowed& x, std::byte* chunk, int token) {
    as<uint4>(chunk + (lane_id() / 4 * kOctet + token) * 64 + lane_id() % 4 * 16) = x.pairs;
    write_sum(x.sum, chunk + 2 * kChunk * kOctet + token * 32);
  }

 private:
  QUERN_DEVICE static void write_pairs(uint4 pairs, std::byte* chunk) {
    std::byte* own = chunk + lane_id() / 8 * 64 + lane_id() % 2 * 32 + lane_id() % 8 / 2 * 4;
    as<uint32_t>(own) = pairs.x;
    as<uint32_t>(own + 16) = pairs.y;
    as<uint32_t>(own + kChunk) = pairs.z;
    as<uint32_t>(own + kChunk + 16) = pairs.w;
  }

  /// Lane t multiplies sums 2t and 2t + 1, and then 2t + 8 and 2t + 9.
  QUERN_DEVICE static void write_sum(half sum, std::byte* sums) {
    const int at = lane_id() / 8 * 8 + lane_id() % 2 * 4 + lane_id() / 4 % 2 * 2;
    if (lane_id() % 4 < 2) as<half>(sums + at) = sum;
  }
};

struct WgmmaOrder {
  static constexpr int kAtOnce = 4;
  static constexpr int kStepBytes = kOctet * 32;

  QUERN_DEVICE static Eight read(const float* row, int chunk, int pitch) {
    return read_eight(row, chunk * kChunk + column(0), 4, pitch);
  }

  QUERN_DEVICE static int column(int i) { return 8 * lane_id() + i; }

  QUERN_DEVICE static float sum_of_16(float first, float last) {
    return across_lanes<2>(first + last, Sum());
  }

  QUERN_DEVICE static Narrowed sorted(const Narrowed& x) { return x; }

  QUERN_DEVICE static void write(const Narrowed& x, std::byte* chunk, int token) {
    const int lane = lane_id();
    as<uint4>(chunk + byte_of(token, 8 * lane)) = x.pairs;
    if (lane % 2 == 0) as<half>(chunk + byte_of(token, kChunk + lane / 2)) = x.sum;
  }

  /// The sums count as columns after the last.
  QUERN_DEVICE static int byte_of(int token, int column) {
    return column / 16 * kStepBytes + token * 32 + (column % 16 * 2 ^ token / 4 * 16);
  }
};

/// The numbers of `MmaOrder`, in the places of `WgmmaOrder`.
struct MixedOrder : MmaOrder {
  QUERN_DEVICE static Narrowed sorted(const Narrowed& x) { return x; }

  QUERN_DEVICE static void write(const Narrowed& x, std::byte* chunk, int token) {
    const auto at = [&](int column) { return chunk + WgmmaOrder::byte_of(token, column); };
    as<uint2>(at(column(0))) = {x.pairs.x, x.pairs.y};
    as<uint2>(at(column(4))) = {x.pairs.z, x.pairs.w};
    if (lane_id() % 4 < 2) as<half>(at(kChunk + lane_id() / 4 + lane_id() % 2 * 8)) = x.sum;
  }
};

/// A norm's weights are seldom still in L2.
QUERN_DEVICE void prefetch_norm(const Operand& operand) {
  if (operand.norm != nullptr && (blockIdx.x | blockIdx.y | uniform_warp_id()) == 0) {
    prefetch(operand.norm, operand.rows.pitch() * sizeof(float));
  }
}

QUERN_DEVICE std::byte* staged_chunk(const Staged& staged, int chunk, unsigned place) {
  return staged.data + (int64_t{chunk} * staged.octets + place / kOctet) * kOctetBytes;
}

}  // namespace quern::cuda
