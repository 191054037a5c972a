// Attention for generated tokens. A block has up to 8 query heads of one token and one key head,
// and one split of the token's pages. Its warps take runs of 16 positions in turn. Each copies its
// own, so they meet only at the start and at the end:
//
//   | warp 0 | warp 1 | warp 2 | warp 3 | warp 4 | warp 5 | warp 6 | warp 7 | warp 0 | ...
//   |              page 0               |              page 1               |
//
// The splits follow from the token's position alone. If there are several, a second kernel joins
// them in order. The block may also do the token's `rope_store`: it then reads its pages while the
// product before it still runs, and mends the newest position in shared memory.
#include "backends/cuda/divisor.h"
#include "backends/cuda/kernels/attention.cuh"
#include "backends/cuda/kernels/rope.cuh"

namespace quern::cuda {
namespace {

constexpr int kRun = 16;
constexpr int kPageRuns = kPageTokens / kRun;

template <int kDim>
constexpr int kWarps = kDim <= 128            ? 8
                       : kDim == kMostHeadDim ? 2
                                              : 4;
/// Of a run's keys, or of its values.
template <int kDim>
constexpr int kRunBytes = 2 * kRun * kDim;
template <int kDim>
constexpr int kBufferBytes = parts_fetched(kDim) * kRunBytes<kDim>;

template <int kDim>
using BlockRotator = Rotator<kDim, kWarps<kDim> * kWarp>;

struct Splits {
  int first_page;
  int end_page;
  int pages_each = kPagesPerSplit;
  int count = 1;

  QUERN_DEVICE Splits(const Attending& job, int position)
      : first_page(first_seen(job, position) / kPageTokens), end_page(position / kPageTokens + 1) {
    const int pages = end_page - first_page;
    if (pages <= pages_each) return;  // which spares a short context two slow divisions
    pages_each = max(ceil_div(pages, job.most_splits), pages_each);
    count = ceil_div(pages, pages_each);
  }
};

/// What a block works on.
struct Share {
  int row;
  int key_head;
  int first_head;
  int heads;
};

QUERN_DEVICE void prefetch_gate(const Attending& job, const Share& share) {
  const int width = job.cache.value_dim;
  const int at = threadIdx.x * kWarp;
  if (at >= share.heads * width) return;
  asm volatile(
      "prefetch.global.L1 [%0];" ::"l"(job.gate[share.row] + share.first_head * width + at));
}

/// A block's queries. Rows are a little longer than needed, to start in different banks.
template <int kDim>
struct Queries {
  half rows[kBlockQueries][kDim + 8];

  QUERN_DEVICE void set(int head, int dim, float x) { rows[head][dim] = narrow_queries(x, 0).x; }

  QUERN_DEVICE void read(const Attending& job, const Share& share) {
    const int width = job.cache.key_dim;
    const float* from = job.queries[share.row] + share.first_head * width;
    for (int head = warp_id(); head < share.heads; head += kWarps<kDim>) {
#pragma unroll
      for (int first = 0; first < kDim; first += kWarp) {
        const int dim = first + lane_id();
        set(head, dim, dim < width ? from[head * width + dim] : 0);
      }
    }
  }

  /// They are the upper half of the operand.
  QUERN_DEVICE Fragment fragment(int head, int step) const {
    const half* own = &rows[head][16 * step + lane_id() % 4 * 2];
    return {as<uint32_t>(own), 0, as<uint32_t>(own + 8), 0};
  }
};

/// The token's own key and value, as the cache holds them.
template <int kDim>
struct Newest {
  half key[kDim];
  half value[kDim];
};

/// A warp's place in shared memory for one run of keys and values, as f16.
template <int kDim>
struct RunBuffer {
  const Pages& cache;
  int head;
  std::byte* memory;
  Arrivals& filled;

  QUERN_DEVICE std::byte* keys() const { return memory; }
  QUERN_DEVICE std::byte* values() const { return memory + (kBufferBytes<kDim> - kRunBytes<kDim>); }
  /// q8_0 is not copied, but widened by the warp.
  QUERN_DEVICE int copies() const {
    return !cache.q8_keys + (parts_fetched(kDim) > 1 && !cache.q8_values);
  }

  QUERN_DEVICE void open() const {
    if (lane_id() == 0 && copies() > 0) filled.expect(copies());
    __syncwarp();
  }

  QUERN_DEVICE void fetch(int page, unsigned run) const {
    fetch_part(keys(), cache.keys(page, head), run % kPageRuns, cache.q8_keys);
    if (parts_fetched(kDim) == 1) return;
    fetch_part(values(), cache.values(page, head), run % kPageRuns, cache.q8_values);
  }

  QUERN_DEVICE void await(int round) const {
    if (copies() > 0) filled.await(round);
    __syncwarp();
  }

  QUERN_DEVICE void mend(unsigned position, const Newest<kDim>& newest) const {
    if (lane_id() < kDim / 8) {
      const int at = 16 * piece_index(kDim, position % kRun, lane_id());
      as<uint4>(keys() + at) = as<uint4>(newest.key + 8 * lane_id());
      as<uint4>(values() + at) = as<uint4>(newest.value + 8 * lane_id());
    }
    __syncwarp();
  }

 private:
  QUERN_DEVICE void fetch_part(std::byte* to, const std::byte* part, int run, bool q8) const {
    constexpr int kPieces = kRunBytes<kDim> / 16;
    if (!q8) return filled.stream(to, part + run * kRunBytes<kDim>, kRunBytes<kDim>);
    // Read afresh, so that the compiler prepares none of this for an f16 cache.
    int lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
#pragma unroll 4
    for (int first = 0; first < kPieces; first += kWarp) {
      as<uint4>(to + 16 * (first + lane)) = read_q8<kDim>(part, run * kPieces + first + lane);
    }
  }
};

/// Four dimensions of a weighted sum of values.
struct Joined {
  float4 sums = {};
  Weight weight = {-INFINITY, 0};

  /// Joins `count` partials that lie `stride` floats apart, each of `kDim` sums and a weight. Runs
  /// of `kLanes` lanes share them out, up to `kEach` for each.
  template <int kDim, int kLanes, int kEach>
  QUERN_DEVICE static Joined of(const float* partials, int stride, int count, int dim) {
    const auto index = [](int i) { return i * kLanes + lane_id() % kLanes; };
    Joined parts[kEach];
    Joined all;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float* partial = partials + index(i) * stride;
      if (index(i) < count) parts[i] = {as<float4>(partial + dim), as<Weight>(partial + kDim)};
      all.weight.best = fmaxf(all.weight.best, parts[i].weight.best);
    }
    all.weight.best = across_lanes<kLanes>(all.weight.best, Max());
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const auto [sums, weight] = parts[i];
      const float decay = fast_exp2(weight.best - all.weight.best);
      all.sums = {fmaf(decay, sums.x, all.sums.x), fmaf(decay, sums.y, all.sums.y),
                  fmaf(decay, sums.z, all.sums.z), fmaf(decay, sums.w, all.sums.w)};
      all.weight.total = fmaf(decay, weight.total, all.weight.total);
    }
    const auto sum = [](float own) { return across_lanes<kLanes>(own, Sum()); };
    return {{sum(all.sums.x), sum(all.sums.y), sum(all.sums.z), sum(all.sums.w)},
            {all.weight.best, sum(all.weight.total)}};
  }

  /// `out` is where these dimensions go.
  QUERN_DEVICE void write(const Attending& job, int head, int dim, float* out) const {
    const float normalizer = weight.normalizer(job, head);
    float own[] = {sums.x, sums.y, sums.z, sums.w};
    if (job.gate.data != nullptr) {
      float gates[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        gates[i] = dim + i < job.cache.value_dim ? gate_of(job, out + i) : 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) own[i] *= sigmoid(gates[i]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (dim + i < job.cache.value_dim) out[i] = own[i] * normalizer;
    }
  }
};

/// A warp's weighted sums of values. Here the values are the tall operand, so that no register or
/// product goes to queries that are not there: lane 4g + t has queries 2t and 2t + 1 of dimensions
/// g and g + 8 of every 16.
template <int kDim>
struct Weighted {
  static constexpr int kDims = summed_dims(kDim);

  Sums sums[kDims / 16] = {};

  /// `decay` and `weights` are of query g.
  QUERN_DEVICE void add(const std::byte* values, float decay, Fragment weights) {
    if (__any_sync(kAllLanes, decay != 1)) {
      const float decays[] = {__shfl_sync(kAllLanes, decay, lane_id() % 4 * 8),
                              __shfl_sync(kAllLanes, decay, lane_id() % 4 * 8 + 4)};
#pragma unroll
      for (int i = 0; i < kDims / 4; ++i) sums[i / 4][i % 4] *= decays[i % 2];
    }
#pragma unroll
    for (int i = 0; i < kDims / 16; ++i) {
      const uint4 b = load_values<kDim>(values, 0, 2 * i);
      mma(sums[i], {b.x, b.z, b.y, b.w}, weights.x, weights.z);
    }
  }
};

/// Joins the warps' sums through their buffers, and writes the block's result or its part of one.
template <int kDim>
QUERN_DEVICE void finish(const Attending& job, const Share& share, const Weighted<kDim>& weighted,
                         Weight weight, bool whole, float* buffers) {
  constexpr int kDims = summed_dims(kDim);
  constexpr int kStride = kBufferBytes<kDim> / sizeof(float);
  constexpr int kPitch = kDims + 4;
  static_assert(kBlockQueries * kPitch <= kStride);
  float* own = buffers + warp_id() * kStride;
  if (lane_id() % 4 == 0) as<Weight>(own + lane_id() / 4 * kPitch + kDims) = weight;
  own += lane_id() % 4 * 2 * kPitch + lane_id() / 4;
#pragma unroll
  for (int i = 0; i < kDims / 4; ++i) own[i % 2 * kPitch + i / 2 * 8] = weighted.sums[i / 4][i % 4];

#pragma unroll 1
  for (int first = 0; first < kBlockQueries * kDims; first += 4 * kWarps<kDim> * kWarp) {
    const int query = (first + 4 * threadIdx.x) / kDims;
    const int dim = (first + 4 * threadIdx.x) % kDims;
    const int head = share.first_head + query;
    float* out = at_once(whole ? job.out[share.row] + (head * job.cache.value_dim + dim)
                               : partial_of(job, blockIdx.z, head, blockIdx.y) + dim);
    if (first == 0) __syncthreads();
    if (query >= share.heads) return;
    const Joined all =
        Joined::of<kDims, 1, kWarps<kDim>>(buffers + query * kPitch, kStride, kWarps<kDim>, dim);
    if (whole) {
      all.write(job, head, dim, out);
    } else {
      as<float4>(out) = all.sums;
      if (dim == 0) as<Weight>(out + kDims) = all.weight;
    }
  }
}

/// Each warp turns a query. The `last` split writes them, and its last two warps store the key and
/// the value. All addresses are ready before the inputs are.
template <int kDim>
QUERN_DEVICE void rotate(Stamp stamp, const Rotation& job, BlockRotator<kDim>& rotator,
                         const Share& share, TokenEntry token, bool last, Queries<kDim>& queries,
                         Newest<kDim>& newest) {
  const Pages& cache = job.cache;
  const int warp = uniform_warp_id();
  const bool stores = last && job.keys.data != nullptr;
  const bool has_key = stores && warp == kWarps<kDim> - 1;
  const bool has_value = stores && warp == kWarps<kDim> - 2;
  const auto start_of = [&](const Rows& rows, int head, int width) {
    return at_once(rotator.start_of(rows, share.row, head, width));
  };
  const float* query_start = start_of(job.queries, share.first_head + warp, cache.key_dim);
  float* out_start = start_of(job.out, share.first_head + warp, cache.key_dim);
  const float* key_start = start_of(job.keys, share.key_head, cache.key_dim);
  const float* value_start = start_of(job.values, share.key_head, cache.value_dim);
  std::byte* part = at_once(has_key ? cache.keys(cache.page_of(token), share.key_head)
                                    : cache.values(cache.page_of(token), share.key_head));
  rotator.aim(token.position);
  rotator.settle();
  insist_on(query_start, out_start, key_start, value_start, part);
  await_inputs();
  admit_next();

  typename BlockRotator<kDim>::Pairs key = {};
  typename BlockRotator<kDim>::Head value = {};
  if (has_key) key = rotator.read(key_start);
  if (has_key || has_value) value = rotator.read_value(value_start);
  constexpr int kEach = kBlockQueries / kWarps<kDim>;
  typename BlockRotator<kDim>::Pairs read[kEach] = {};
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int first = i * kWarps<kDim>;
    if (first + warp < share.heads) read[i] = rotator.read(query_start + first * cache.key_dim);
  }
  note_time(stamp);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int first = i * kWarps<kDim>;
    if (first + warp >= share.heads) break;
    const auto query = rotator.turn_query(read[i]);
#pragma unroll
    for (int j = 0; j < rotator.kEach; ++j)
      queries.set(first + warp, rotator.dim_of(j), query.at[j]);
    if (last) rotator.write(query, out_start + first * cache.key_dim);
  }
  half* own = (has_key ? newest.key : newest.value) + lane_id();
  const auto keep = [&](int i, half x) { own[i * kWarp] = x; };
  if (has_key) rotator.store_key(key, value, part, token.position, keep);
  if (has_value) rotator.store_value(value, part, token.position, keep);
}

/// Most models' attention: it rotates, and has an f16 cache, whole heads and plain scores. A kernel
/// runs once through its code, and waits for memory wherever it jumps over what it does not need.
/// So this kind has one of its own.
bool is_usual(const Attending& job, const Rotation* rotation) {
  const Pages& cache = job.cache;
  return rotation != nullptr && !is_shaped(job) && !cache.q8_keys && !cache.q8_values &&
         cache.key_dim == cache.dim() && cache.value_dim == cache.dim();
}

/// Tells the compiler what `is_usual` found.
template <int kDim, bool kUsual, typename Job>
QUERN_DEVICE Job known(Job job) {
  if constexpr (kUsual) {
    job.cache = {job.cache.data, job.cache.heads, kDim, kDim, false, false, job.cache.windowed};
  }
  return job;
}

template <int kDim, bool kUsual>
__global__ void __launch_bounds__(kWarps<kDim>* kWarp, 2)
    generated_kernel(Stamp stamp, const __grid_constant__ Attending given_job,
                     const __grid_constant__ Rotation given_rotation, Divisor key_heads,
                     bool asked_to_rotate, bool admits_early) {
  if (admits_early) admit_next();
  const Attending job = known<kDim, kUsual>(given_job);
  const Rotation rotation = known<kDim, kUsual>(given_rotation);
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ __align__(16) Queries<kDim> queries;
  __shared__ __align__(16) Newest<kDim> newest;
  __shared__ Arrivals filled[kWarps<kDim>];
  const Pages& cache = job.cache;
  const SpanEntry span = job.step.spans[blockIdx.z];
  BlockRotator<kDim> rotator(rotation);
  const TokenEntry token = job.step.tokens[span.first_row];
  const Splits splits(job, span.first_position);
  if (blockIdx.y >= splits.count) return;

  const int group = key_heads.quotient(job.heads);
  const int key_head = key_heads.remainder(blockIdx.x);
  const int first_query = key_heads.quotient(blockIdx.x) * kBlockQueries;
  const Share share = {span.first_row, key_head, key_head * group + first_query,
                       min(group - first_query, kBlockQueries)};
  const bool rotates = kUsual || (kDim <= kMostRotatedWithin && asked_to_rotate);
  const bool last = blockIdx.y == splits.count - 1;
  // If the cache is another kernel's to write, that may not have ended yet.
  const bool owns_cache = rotates && rotation.keys.data != nullptr;

  const int warp = uniform_warp_id();
  const int first_page = splits.first_page + blockIdx.y * splits.pages_each;
  const int first_run = first_page * kPageRuns + warp;
  const int end_run =
      min((first_page + splits.pages_each) * kPageRuns, span.first_position / kRun + 1);
  const auto page_of = [&](int run) {
    return run < end_run ? job.step.lists[cache.list_of(span) + run / kPageRuns] : 0;
  };
  const RunBuffer<kDim> buffer = {cache, key_head, shared + warp * kBufferBytes<kDim>,
                                  filled[warp]};
  buffer.open();
  int page = page_of(first_run);
  int next_page = page_of(first_run + kWarps<kDim>);
  if (!owns_cache) begin(stamp);
  if (first_run < end_run) buffer.fetch(page, first_run);
  if (first_run + kWarps<kDim> < end_run) {
    // The warps of a page ask for a quarter of it each.
    const int bytes = cache.head_bytes() / kPageRuns;
    const unsigned quarter = (first_run + kWarps<kDim>) % kPageRuns;
    prefetch(cache.keys(next_page, key_head) + quarter * bytes, bytes, passing_through());
  }
  if (rotates) {
    rotate(stamp, rotation, rotator, share, token, last, queries, newest);
  } else {
    queries.read(job, share);
  }
  if (job.gate.data != nullptr && splits.count == 1) prefetch_gate(job, share);
  __syncthreads();

  const int query = min(lane_id() / 4, share.heads - 1);
  const int head = share.first_head + query;
  Softmax<1, !kUsual> softmax(job, {token.position, token.position}, {head, head});
  Weighted<kDim> weighted;
  int round = 0;
#pragma unroll 1
  for (int run = first_run; run < end_run; run += kWarps<kDim>) {
    page = next_page;
    next_page = page_of(run + 2 * kWarps<kDim>);
    buffer.await(round++);
    if (owns_cache && last && run == end_run - 1) buffer.mend(token.position, newest);
    Sums scores[kRun / 8] = {};
    Fragment weights[1];
    multiply_keys<kDim, kDim / 16>(
        buffer.keys(), [&](int step) { return queries.fragment(query, step); }, scores);
    const float decay = softmax.absorb(scores, run * kRun, weights).x;
    weighted.add(buffer.values(), decay, weights[0]);
    __syncwarp();
    if (run + kWarps<kDim> < end_run) buffer.fetch(page, run + kWarps<kDim>);
  }
  finish(job, share, weighted, softmax.weight(0), splits.count == 1, &as<float>(shared));
}

constexpr int kMergingLanes = 8;
constexpr int kMergedDims = 32;
constexpr int kMergingThreads = kMergedDims / 4 * kMergingLanes;

// A block joins the splits of some dimensions of one head of one token. Eight lanes share four.
template <int kDim>
__global__ void __launch_bounds__(kMergingThreads)
    merge_kernel(Stamp stamp, const __grid_constant__ Attending job) {
  admit_next();
  const int head = blockIdx.x;
  const SpanEntry span = job.step.spans[blockIdx.y];
  const int splits = Splits(job, span.first_position).count;
  const int dim = blockIdx.z * kMergedDims + threadIdx.x / kMergingLanes * 4;
  const float* partials = at_once(partial_of(job, blockIdx.y, head, 0));
  float* out = at_once(job.out[span.first_row] + (head * job.cache.value_dim + dim));
  await_inputs(stamp);
  if (splits == 1) return;
  const Joined all = Joined::of<kDim, kMergingLanes, kMostSplits / kMergingLanes>(
      partials, job.partial_floats(), splits, dim);
  if (threadIdx.x % kMergingLanes == 0) all.write(job, head, dim, out);
}

}  // namespace

void attend_generated(Queue& queue, const Attending& job, const Rotation* rotation) {
  const dim3 blocks(job.cache.heads * ceil_div(job.heads / job.cache.heads, kBlockQueries),
                    job.partials != nullptr ? job.most_splits : 1, job.spans);
  // The next product's weights would delay the pages of a long context, or a brief product before.
  const bool admits_early = job.partials == nullptr && !queue.has_experts;
  with_dim(job.cache.dim(), [&]<int kDim>(std::integral_constant<int, kDim>) {
    const auto kernel = is_usual(job, rotation)
                            ? generated_kernel<kDim, (kDim <= kMostRotatedWithin)>
                            : generated_kernel<kDim, false>;
    launch(queue, "attention", kernel,
           {blocks, kWarps<kDim> * kWarp, kWarps<kDim> * kBufferBytes<kDim>}, job,
           rotation != nullptr ? *rotation : Rotation{}, job.cache.heads, rotation != nullptr,
           admits_early);
    if (job.partials == nullptr) return;
    launch(queue, "merge", merge_kernel<summed_dims(kDim)>,
           {dim3(job.heads, job.spans, summed_dims(kDim) / kMergedDims), kMergingThreads}, job);
  });
}

}  // namespace quern::cuda
