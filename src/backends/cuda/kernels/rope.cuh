// The parts of `rope_store`, which runs as a kernel of its own or within a generated token's
// attention. A warp has a head at a time, and lane l has its dimensions l, 32 + l and so on:
//
//   out[i] = (x[i] × own[i] + x[partner[i]] × other[i]) / rms(x)
#pragma once

#include <numbers>

#include "backends/cuda/kernels/page.cuh"

namespace quern::cuda {

/// Each of a block's `kThreads` has one, for the same token.
template <int kDim, int kThreads>
class Rotator {
 public:
  static constexpr int kEach = kDim / kWarp;

  /// A lane's dimensions of a head, with zeros beyond its width.
  struct Head {
    float at[kEach];
  };

  /// A head as it is read, or the factors for that.
  struct Pairs {
    Head own;
    Head partners;
  };

  /// Starts to read weights, and nothing else.
  QUERN_DEVICE explicit Rotator(const Rotation& job) : job_(job) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) distances_[i] = distance_of(dim_of(i));
#pragma unroll
    for (int i = 0; i < kAimed; ++i) {
      const int dim = i * kThreads + threadIdx.x;
      const int distance = distance_of(dim);
      const int pair = job.adjacent ? (dim - skipped()) / 2 : dim - skipped() + min(distance, 0);
      frequencies_[i] = distance != 0 ? job.frequencies[pair] : 0;
    }
    for_queries_ = weights_of(job.query_norm);
    for_keys_ = weights_of(job.key_norm);
  }

  /// For the whole block, once, before any head is turned. Whole turns are taken off the angles in
  /// double precision.
  QUERN_DEVICE void aim(int position) {
    __shared__ float2 angles[kDim];
#pragma unroll
    for (int i = 0; i < kAimed; ++i) {
      const int dim = i * kThreads + threadIdx.x;
      const double turns = position * frequencies_[i] * (std::numbers::inv_pi / 2);
      if (dim < kDim) sincospif(2 * float(turns - rint(turns)), &angles[dim].x, &angles[dim].y);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float magnitude = distances_[i] != 0 ? job_.magnitude : 1;
      auto [sine, cosine] = angles[dim_of(i)];
      cosine *= magnitude;
      sine *= distances_[i] < 0 ? magnitude : -magnitude;
      for_queries_.own.at[i] *= cosine;
      for_queries_.partners.at[i] *= sine;
      for_keys_.own.at[i] *= cosine;
      for_keys_.partners.at[i] *= sine;
    }
  }

  /// Has `aim` done by now.
  QUERN_DEVICE void settle() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      sum += for_queries_.own.at[i] + for_queries_.partners.at[i];
      sum += for_keys_.own.at[i] + for_keys_.partners.at[i];
    }
    insist_on(__float_as_uint(sum));
  }

  QUERN_DEVICE static int dim_of(int i) { return i * kWarp + lane_id(); }

  /// Where a lane's first dimension of a head is.
  QUERN_DEVICE static float* start_of(const Rows& rows, int row, int head, int width) {
    return rows[row] + (head * width + lane_id());
  }

  /// The dimensions at the start of a key that are its value.
  QUERN_DEVICE int skipped() const { return job_.cache.latent ? job_.cache.value_dim : 0; }

  /// The first `in_front` dimensions are read from `front`.
  QUERN_DEVICE Pairs read(const float* start, const float* front = nullptr,
                          int in_front = 0) const {
    Pairs x = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (dim_of(i) >= job_.cache.key_dim) continue;
      const float* from = dim_of(i) < in_front ? front : start - in_front;
      x.own.at[i] = from[i * kWarp];
      x.partners.at[i] = (from + distances_[i])[i * kWarp];
    }
    return x;
  }

  QUERN_DEVICE Head read_value(const float* start) const {
    Head x;
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      x.at[i] = dim_of(i) < job_.cache.value_dim ? start[i * kWarp] : 0;
    return x;
  }

  QUERN_DEVICE void write(const Head& x, float* start) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (dim_of(i) < job_.cache.key_dim) start[i * kWarp] = x.at[i];
    }
  }

  QUERN_DEVICE Head turn_query(const Pairs& x) const {
    return turn(x, for_queries_, job_.query_norm != nullptr);
  }

  /// Turns a key and stores it. See `store_head`, and page.cuh for why it needs the value.
  template <typename Stored>
  QUERN_DEVICE void store_key(const Pairs& x, const Head& value, std::byte* part, int position,
                              const Stored& stored) const {
    const Head key = turn(x, for_keys_, job_.key_norm != nullptr);
    bool nan = false;
#pragma unroll
    for (int i = 0; i < kEach; ++i) nan |= isnan(key.at[i]) | isnan(value.at[i]);
    store_head(key.at, part, job_.cache.q8_keys, position & (kPageTokens - 1),
               __any_sync(kAllLanes, nan) ? skipped() : kDim, stored);
  }

  template <typename Stored>
  QUERN_DEVICE void store_value(const Head& value, std::byte* part, int position,
                                const Stored& stored) const {
    store_head(value.at, part, job_.cache.q8_values, position & (kPageTokens - 1), kDim, stored);
  }

 private:
  /// The angles that each thread works out for the block.
  static constexpr int kAimed = ceil_div(kDim, kThreads);

  /// To a dimension's partner; 0 if it does not turn.
  QUERN_DEVICE int distance_of(int dim) const {
    dim -= skipped();
    const int distance = dim < 0 || dim >= 2 * job_.pairs ? 0 : job_.adjacent ? 1 : job_.pairs;
    return (job_.adjacent ? dim % 2 != 0 : dim >= job_.pairs) ? -distance : distance;
  }

  QUERN_DEVICE Pairs weights_of(const float* norm) const {
    if (norm != nullptr) return read(norm + lane_id());
    Head ones;
#pragma unroll
    for (float& one : ones.at) one = 1;
    return {ones, ones};
  }

  QUERN_DEVICE Head turn(const Pairs& x, const Pairs& factors, bool normed) const {
    const int width = job_.cache.key_dim;
    float scale = 1;
    if (normed) {
      float squares = 0;
#pragma unroll
      for (const float own : x.own.at) squares = fmaf(own, own, squares);
      scale = rsqrtf(__fdividef(across_lanes(squares, Sum()), width) + job_.epsilon);
    }
    Head out;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float other = x.partners.at[i] * factors.partners.at[i];
      out.at[i] = dim_of(i) < width ? fmaf(x.own.at[i], factors.own.at[i], other) * scale : 0;
    }
    return out;
  }

  const Rotation& job_;
  int distances_[kEach];
  double frequencies_[kAimed];
  Pairs for_queries_;
  Pairs for_keys_;
};

}  // namespace quern::cuda
