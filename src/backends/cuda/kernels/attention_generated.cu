// Attention for generated tokens. A block has up to 8 query heads of one token and one key head,
// and one split of the token's pages. Its four warps share each page:
//
//   page:  | warp 0: positions 0-15 | warp 1: 16-31 | warp 2: 32-47 | warp 3: 48-63 |
//
// The splits follow from the token's position alone. If there are several, a second kernel joins
// them in order. The block may also do the token's `rope_store`: it then reads its pages while the
// product before it still runs, and mends the newest position in shared memory.
#include "backends/cuda/kernels/attention.cuh"
#include "backends/cuda/kernels/rope.cuh"

namespace quern::cuda {
namespace {

constexpr int kWarps = kRopeWarps;
constexpr int kThreads = kWarps * kWarp;
constexpr int kQueries = kRopeHeads;

struct Splits {
  int first_page;
  int end_page;
  int pages_each;
  int count;

  QUERN_DEVICE Splits(const Attending& job, int position)
      : first_page(first_page_seen(job, position)),
        end_page(position / kPageTokens + 1),
        pages_each(max(ceil_div(end_page - first_page, job.most_splits), int{kPagesPerSplit})),
        count(ceil_div(end_page - first_page, pages_each)) {}
};

QUERN_DEVICE float* partial_of(const Attending& job, int span, int head, int split) {
  return job.partials +
         ((int64_t{span} * job.heads + head) * job.most_splits + split) * job.partial_floats();
}

/// What a block works on.
struct Share {
  int row;
  int key_head;
  int first_head;
  int heads;
};

/// A block's queries. Rows are a little longer than needed, to start in different banks.
template <int kDim>
struct Queries {
  half rows[kQueries][kDim + 8];

  QUERN_DEVICE void set(int head, int dim, float x) { rows[head][dim] = narrow_queries(x, 0).x; }

  QUERN_DEVICE void read(const Attending& job, const Share& share) {
    const int width = job.cache.key_dim;
    const float* from = job.queries[share.row] + share.first_head * width;
    for (int dim = threadIdx.x; dim < kDim; dim += kThreads) {
#pragma unroll
      for (int head = 0; head < kQueries; ++head) {
        set(head, dim, head < share.heads && dim < width ? from[head * width + dim] : 0);
      }
    }
  }

  /// They are the upper half of the operand.
  QUERN_DEVICE Fragment fragment(int step) const {
    const half* own = &rows[lane_id() / 4][16 * step + lane_id() % 4 * 2];
    return {as<uint32_t>(own), 0, as<uint32_t>(own + 8), 0};
  }
};

/// Joins the warps' sums through `memory`, and writes the block's result or its part of one.
template <int kDim>
QUERN_DEVICE void finish(const Attending& job, const Share& share,
                         const Attender<kDim, 1>& attender, bool whole, std::byte* memory) {
  __shared__ Weight weights[kQueries][kWarps];
  auto& sums = as<float[kWarps][kQueries][kDim + 8]>(memory);
  const int query = lane_id() / 4;
  const Weight own = attender.weight(0);
  if (lane_id() % 4 == 0) weights[query][warp_id()] = own;
  __syncthreads();

  Weight all = {own.best, 0};
#pragma unroll
  for (const Weight& each : weights[query]) all.best = fmaxf(all.best, each.best);
#pragma unroll
  for (const Weight& each : weights[query])
    all.total += fast_exp2(each.best - all.best) * each.total;
  const int head = share.first_head + min(query, share.heads - 1);
  const float factor = fast_exp2(own.best - all.best) * (whole ? all.normalizer(job, head) : 1);
  if (!whole && threadIdx.x == 4 * query && query < share.heads) {
    as<Weight>(partial_of(job, blockIdx.z, head, blockIdx.y) + kDim) = all;
  }
#pragma unroll
  for (int i = 0; i < kDim / 8; ++i) {
    as<float2>(&sums[warp_id()][query][8 * i + lane_id() % 4 * 2]) = {attender.out[i][0] * factor,
                                                                      attender.out[i][1] * factor};
  }
  __syncthreads();

  const int width = whole ? job.cache.value_dim : kDim;
  const int stride = whole ? width : job.most_splits * job.partial_floats();
  float* out = whole ? job.out[share.row] + share.first_head * width
                     : partial_of(job, blockIdx.z, share.first_head, blockIdx.y);
  for (int dim = threadIdx.x; dim < width; dim += kThreads) {
#pragma unroll
    for (int i = 0; i < kQueries; ++i) {
      const float sum = (sums[0][i][dim] + sums[1][i][dim]) + (sums[2][i][dim] + sums[3][i][dim]);
      if (i < share.heads) out[i * stride + dim] = sum;
    }
  }
}

template <int kDim>
__global__ void __launch_bounds__(kThreads)
    generated_kernel(Stamp stamp, const __grid_constant__ Attending job,
                     const __grid_constant__ Rotation rotation, bool rotates) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ __align__(16) Queries<kDim> queries;
  __shared__ __align__(16) NewHeads<kDim> heads;
  const Pages& cache = job.cache;
  const SpanEntry span = job.step.spans[blockIdx.z];
  const TokenEntry token = job.step.tokens[span.first_row];
  const Splits splits(job, token.position);
  if (blockIdx.y >= splits.count) return;

  const int group = job.heads / cache.heads;
  const int key_head = blockIdx.x % cache.heads;
  const int first_query = blockIdx.x / cache.heads * kQueries;
  const int first_page = splits.first_page + blockIdx.y * splits.pages_each;
  const PageRing<kDim, kThreads> ring = {shared, cache, job.step.lists + span.pages_at, key_head,
                                         min(first_page + splits.pages_each, splits.end_page)};
  const Share share = {span.first_row, key_head, key_head * group + first_query,
                       min(group - first_query, kQueries)};
  const bool stores = rotates && ring.end == splits.end_page;

  if (!rotates) begin(stamp);
  ring.start(first_page);

  if (rotates) {
    const Rotator<kDim> rotator(rotation, token.position);
    float* out = rotation.out[share.row] + share.first_head * cache.key_dim;
    begin(stamp);
    rotator.rotate(share.row, key_head, share.first_head, share.heads, heads,
                   [&](int head, int dim, float x) {
                     queries.set(head, dim, x);
                     if (stores && head < share.heads && dim < cache.key_dim) {
                       out[head * cache.key_dim + dim] = x;
                     }
                   });
  } else {
    queries.read(job, share);
  }
  __syncthreads();
  const bool mends = stores && warp_id() < 2;
  const uint4 newest = mends ? store_new(cache, token, key_head, heads, warp_id() == 0) : uint4{};

  const int head = share.first_head + min(lane_id() / 4, share.heads - 1);
  Attender<kDim, 1> attender(job, {token.position, token.position}, {head, head});
#pragma unroll
  for (int step = 0; step < kDim / 16; ++step) attender.queries[step] = queries.fragment(step);
#pragma unroll 1
  for (int page = first_page; page < ring.end; ++page) {
    if (const int next = page + ring.kStages; next < ring.end && warp_id() == kWarps - 1) {
      prefetch(cache.keys(ring.table[next], key_head), cache.head_bytes(), passing_through());
    }
    ring.await_next();
    if (stores && page == ring.end - 1) {
      const int piece = piece_index(kDim, token.position & (kPageTokens - 1), lane_id());
      if (mends && lane_id() < kDim / 8) {
        as<uint4>((warp_id() == 0 ? ring.keys(page) : ring.values(page)) + 16 * piece) = newest;
      }
      __syncthreads();
    }
    const int first = page * kPageTokens + 16 * warp_id();
    const int own = 16 * warp_id() * 2 * kDim;
    if (first <= token.position) {
      attender.template absorb<2, false>(ring.keys(page) + own, ring.values(page) + own, first);
    }
    ring.release(page);
  }
  finish(job, share, attender, splits.count == 1, shared);
}

// A block joins the splits of one head of one token, with a thread for each dimension.
__global__ void merge_kernel(Stamp stamp, const __grid_constant__ Attending job) {
  constexpr int kAtOnce = 16;
  const int head = blockIdx.x;
  const SpanEntry span = job.step.spans[blockIdx.y];
  const int splits = Splits(job, span.first_position).count;
  begin(stamp);
  if (splits == 1) return;

  Weight all = {-INFINITY, 0};
  float sum = 0;
  for (int first = 0; first < splits; first += kAtOnce) {
    Weight weights[kAtOnce];
    float sums[kAtOnce];
    float best = all.best;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float* partial = partial_of(job, blockIdx.y, head, min(first + i, splits - 1));
      weights[i] = as<Weight>(partial + blockDim.x);
      sums[i] = partial[threadIdx.x];
      best = fmaxf(best, weights[i].best);
    }
    sum *= fast_exp2(all.best - best);
    all = {best, all.total * fast_exp2(all.best - best)};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float decay = first + i < splits ? fast_exp2(weights[i].best - best) : 0;
      sum = fmaf(decay, sums[i], sum);
      all.total = fmaf(decay, weights[i].total, all.total);
    }
  }
  if (threadIdx.x < job.cache.value_dim) {
    job.out[span.first_row][head * job.cache.value_dim + threadIdx.x] =
        sum * all.normalizer(job, head);
  }
}

}  // namespace

void attend_generated(Queue& queue, const Attending& job, const Rotation* rotation) {
  const dim3 blocks(job.cache.heads * ceil_div(job.heads / job.cache.heads, kQueries),
                    job.partials != nullptr ? job.most_splits : 1, job.spans);
  with_dim(job.cache.dim(), [&]<int kDim>(std::integral_constant<int, kDim>) {
    launch(queue, "attention", generated_kernel<kDim>,
           {blocks, kThreads, PageRing<kDim, kThreads>::kBytes}, job,
           rotation != nullptr ? *rotation : Rotation{}, rotation != nullptr);
  });
  if (job.partials == nullptr) return;
  launch(queue, "merge", merge_kernel, {dim3(job.heads, job.spans), job.cache.dim()}, job);
}

}  // namespace quern::cuda
