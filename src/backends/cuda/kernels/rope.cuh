// The parts of `rope_store`, which runs as a kernel of its own or within a generated token's
// attention. A block of `kRopeThreads` has one token's key head and its queries, and each thread
// has the same dimension of all of them:
//
//   out[i] = (x[i] × own[i] + x[partner[i]] × other[i]) / rms(x)
#pragma once

#include <numbers>

#include "backends/cuda/kernels/page.cuh"

namespace quern::cuda {

constexpr int kRopeWarps = 4;
constexpr int kRopeThreads = kRopeWarps * kWarp;
/// Query heads that are rotated at once.
constexpr int kRopeHeads = 8;

/// One token's key and value for one head, filled up with zeros.
template <int kDim>
struct NewHeads {
  float key[kDim];
  float value[kDim];
};

template <int kDim>
class Rotator {
 public:
  /// Reads only weights. Whole turns are taken off the angles in double precision.
  QUERN_DEVICE Rotator(const Rotation& job, int position) : job_(job) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int dim = dim_of(i);
      const bool second = job.adjacent ? dim % 2 != 0 : dim >= job.pairs;
      const int distance = job.adjacent ? 1 : job.pairs;
      float2 turn = {1, 0};
      partners_[i] = dim;
      if (dim < 2 * job.pairs) {
        partners_[i] += second ? -distance : distance;
        const int pair = job.adjacent ? dim / 2 : min(dim, partners_[i]);
        const double turns = position * job.frequencies[pair] * (std::numbers::inv_pi / 2);
        sincospif(2 * float(turns - rint(turns)), &turn.y, &turn.x);
        turn = {turn.x * job.magnitude, turn.y * (second ? job.magnitude : -job.magnitude)};
      }
      const auto weighted = [&](const float* norm) {
        if (norm == nullptr || dim >= job.cache.key_dim) return turn;
        return float2{turn.x * norm[dim], turn.y * norm[partners_[i]]};
      };
      for_queries_[i] = weighted(job.query_norm);
      for_keys_[i] = weighted(job.key_norm);
    }
  }

  /// Calls `write(index, dim, x)` for up to `kRopeHeads` query heads, with zeros for the rest, and
  /// fills `out`. The block must meet before it reads those, or calls this again.
  template <typename Write>
  QUERN_DEVICE void rotate(int row, int key_head, int first_head, int heads, NewHeads<kDim>& out,
                           const Write& write) const {
    constexpr int kKey = kRopeHeads;
    const int width = job_.cache.key_dim;
    const float* queries = job_.queries[row] + first_head * width;
    const float* key = job_.keys[row] + key_head * width;
    const float* value = job_.values[row] + key_head * job_.cache.value_dim;
    float turned[kKey + 1][kEach];
    float squares[kKey + 1] = {};
    float values[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      values[i] = dim_of(i) < job_.cache.value_dim ? value[dim_of(i)] : 0;
#pragma unroll
      for (int head = 0; head <= kKey; ++head) {
        const float* x = head == kKey ? key : queries + head * width;
        const bool real = (head == kKey || head < heads) && dim_of(i) < width;
        const float own = real ? x[dim_of(i)] : 0;
        const float other = real ? x[partners_[i]] : 0;
        const float2 factors = head == kKey ? for_keys_[i] : for_queries_[i];
        turned[head][i] = fmaf(own, factors.x, other * factors.y);
        squares[head] = fmaf(own, own, squares[head]);
      }
    }
    if (job_.query_norm != nullptr || job_.key_norm != nullptr) {
      __shared__ float4 of_warps[kKey + 1];
#pragma unroll
      for (float& sum : squares) sum = across_lanes(sum, Sum());
#pragma unroll
      for (int head = 0; head <= kKey; ++head) {
        if (lane_id() == 0) (&of_warps[head].x)[warp_id()] = squares[head];
      }
      __syncthreads();
      const float share = __fdividef(1, width);
#pragma unroll
      for (int head = 0; head <= kKey; ++head) {
        const float4 sums = of_warps[head];
        const float mean = ((sums.x + sums.y) + (sums.z + sums.w)) * share;
        const bool scaled =
            head == kKey ? job_.key_norm != nullptr : job_.query_norm != nullptr && head < heads;
#pragma unroll
        for (float& x : turned[head]) x *= scaled ? rsqrtf(mean + job_.epsilon) : 1;
      }
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (dim_of(i) >= kDim) continue;
      out.key[dim_of(i)] = turned[kKey][i];
      out.value[dim_of(i)] = values[i];
#pragma unroll
      for (int head = 0; head < kRopeHeads; ++head) write(head, dim_of(i), turned[head][i]);
    }
  }

 private:
  static constexpr int kEach = ceil_div(kDim, kRopeThreads);

  QUERN_DEVICE static int dim_of(int i) { return i * kRopeThreads + threadIdx.x; }

  const Rotation& job_;
  int partners_[kEach];
  float2 for_queries_[kEach];  ///< own, other
  float2 for_keys_[kEach];
};

/// A warp writes the key, or else the value, into the cache, and returns `store_head`'s pieces.
template <int kDim>
QUERN_DEVICE uint4 store_new(const Pages& cache, TokenEntry token, int head,
                             const NewHeads<kDim>& heads, bool key) {
  bool nan = false;
#pragma unroll
  for (int i = 0; i < kDim; i += kWarp) {
    nan |= isnan(heads.key[i + lane_id()]) | isnan(heads.value[i + lane_id()]);
  }
  return store_head(key ? heads.key : heads.value, kDim,
                    key ? cache.keys(token.page, head) : cache.values(token.page, head),
                    key ? cache.q8_keys : cache.q8_values, token.position & (kPageTokens - 1),
                    __any_sync(kAllLanes, nan) && key);
}

}  // namespace quern::cuda
