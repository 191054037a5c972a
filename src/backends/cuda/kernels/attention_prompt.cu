// Attention for prompts. The queries of a span that share a key head are numbered token by token:
//
//   | token 0: head 0, 1, 2, 3 | token 1: head 0, 1, 2, 3 | ...        16 for each warp of a block
//
// All warps of a block take in each page whole. The last queries have the most to read, so their
// blocks start first.
#include "backends/cuda/kernels/attention.cuh"

namespace quern::cuda {
namespace {

template <int kDim, bool kWgmma, int kWarps>
__global__ void __launch_bounds__(kWarps* kWarp, 1)
    prompt_kernel(Stamp stamp, const __grid_constant__ Attending job) {
#if !QUERN_WGMMA
  if constexpr (kWgmma) __trap();
#endif
  extern __shared__ __align__(128) std::byte shared[];
  const Pages& cache = job.cache;
  const SpanEntry span = job.step.spans[blockIdx.z];
  const int group = job.heads / cache.heads;
  const int key_head = blockIdx.x;
  const int queries = span.tokens * group;
  const int first_query = (gridDim.y - 1 - blockIdx.y) * kWarps * 16;
  await_inputs(stamp);
  if (first_query >= queries) return;

  const auto token_of = [&](int query) { return min(query, queries - 1) / group; };
  const auto head_of = [&](int query) { return key_head * group + query % group; };
  const int first_page = first_page_seen(job, span.first_position + token_of(first_query));
  const int last_position = span.first_position + token_of(first_query + kWarps * 16 - 1);
  const PageRing<kDim, kWarps * kWarp> ring = {shared, cache, job.step.lists + span.pages_at,
                                               key_head, last_position / kPageTokens + 1};
  ring.start(first_page);

  const int upper = first_query + warp_id() * 16 + lane_id() / 4;
  const int lower = upper + 8;
  const float* rows[] = {
      job.queries[span.first_row + token_of(upper)] + head_of(upper) * cache.key_dim,
      job.queries[span.first_row + token_of(lower)] + head_of(lower) * cache.key_dim};
  Attender<kDim> attender(
      job, {span.first_position + token_of(upper), span.first_position + token_of(lower)},
      {head_of(upper), head_of(lower)});
  const auto pair = [&](int which, int column) {
    column += lane_id() % 4 * 2;
    return bits_of(narrow_queries(column < cache.key_dim ? rows[which][column] : 0,
                                  column + 1 < cache.key_dim ? rows[which][column + 1] : 0));
  };
  // `wgmma` gets its queries afresh for each page, from shared memory: ptxas 13.0 may overwrite
  // the registers of an operand that a loop does not set.
  const auto parked = [&](int step) -> Fragment& {
    return (&as<Fragment>(shared + ring.kBytes))[step * kWarps * kWarp + threadIdx.x];
  };
#pragma unroll
  for (int step = 0; step < kDim / 16; ++step) {
    (kWgmma ? parked(step) : attender.queries[step]) = {
        pair(0, 16 * step), pair(1, 16 * step), pair(0, 16 * step + 8), pair(1, 16 * step + 8)};
  }
#pragma unroll 1
  for (int page = first_page; page < ring.end; ++page) {
    ring.await_next();
    if constexpr (kWgmma) {
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) attender.queries[step] = parked(step);
    }
    attender.template absorb<kPageTokens / 8, kWgmma>(ring.keys(page), ring.values(page),
                                                      page * kPageTokens);
    ring.release(page);
  }

#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const int query = upper + 8 * which;
    const float normalizer = attender.weight(which).normalizer(job, head_of(query));
    float* out = job.out[span.first_row + token_of(query)] + head_of(query) * cache.value_dim;
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i) {
      const int column = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
      if (query < queries && column < cache.value_dim) {
        out[column] = attender.out[i / 2][2 * which + i % 2] * normalizer;
      }
    }
  }
}

template <int kDim, bool kWgmma, int kWarps>
void run(Queue& queue, const Attending& job) {
  const int tiles = ceil_div(job.longest_span * (job.heads / job.cache.heads), kWarps * 16);
  launch(queue, "attention", prompt_kernel<kDim, kWgmma, kWarps>,
         {dim3(job.cache.heads, tiles, job.spans), kWarps * kWarp,
          PageRing<kDim, kWarps * kWarp>::kBytes + (kWgmma ? kWarps * 16 * 2 * kDim : 0)},
         job);
}

}  // namespace

void attend_prompt(Queue& queue, const Attending& attending) {
  with_dim(attending.cache.dim(), [&]<int kDim>(std::integral_constant<int, kDim>) {
    // The widest heads leave too few registers for `wgmma`, which cannot spill.
    if constexpr (kDim < kMostHeadDim) {
      if (queue.gpu.wgmma) return run<kDim, true, 12>(queue, attending);
    }
    run<kDim, false, 8>(queue, attending);
  });
}

}  // namespace quern::cuda
