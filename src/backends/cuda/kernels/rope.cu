#include "backends/cuda/kernels/rope.cuh"

namespace quern::cuda {
namespace {

constexpr int kWarps = 4;

/// The queries that a warp reads at once.
constexpr int at_once_for(int dim) { return std::max(512 / dim, 1); }

// A warp has `each` of the queries of one token and key head. The first of a key head's warps also
// has the key and the value.
template <int kDim>
__global__ void __launch_bounds__(kWarps* kWarp)
    rope_kernel(Stamp stamp, const __grid_constant__ Rotation job, int group, int each) {
  constexpr int kAtOnce = at_once_for(kDim);
  const Pages& cache = job.cache;
  const int row = blockIdx.x;
  const int index = blockIdx.y * kWarps + warp_id();
  const int key_head = index % cache.heads;
  const int before = index / cache.heads * each;
  const TokenEntry token = job.step.tokens[row];
  using OwnRotator = Rotator<kDim, kWarps * kWarp>;
  OwnRotator rotator(job);
  rotator.aim(token.position);
  begin(stamp);
  if (before >= group) return;

  const auto start_of = [&](const Rows& rows, int head) {
    return rotator.start_of(rows, row, head, cache.key_dim);
  };
  const bool stores = before == 0 && job.keys.data != nullptr;
  typename OwnRotator::Pairs key = {};
  typename OwnRotator::Head value = {};
  if (stores) {
    const float* values = rotator.start_of(job.values, row, key_head, cache.value_dim);
    key = rotator.read(start_of(job.keys, key_head), values, rotator.skipped());
    if (parts_fetched(kDim) > 1) value = rotator.read_value(values);
  }
  const int end = key_head * group + min(before + each, group);
#pragma unroll 1
  for (int first = key_head * group + before; first < end; first += kAtOnce) {
    typename OwnRotator::Pairs queries[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      queries[i] = rotator.read(start_of(job.queries, min(first + i, end - 1)));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const auto query = rotator.turn_query(queries[i]);
      if (first + i < end) rotator.write(query, start_of(job.out, first + i));
    }
  }
  if (!stores) return;
  const auto ignore = [](int, half) {};
  const int page = cache.page_of(token);
  rotator.store_key(key, value, cache.keys(page, key_head), token.position, ignore);
  if (parts_fetched(kDim) > 1 && !cache.latent) {
    rotator.store_value(value, cache.values(page, key_head), token.position, ignore);
  }
}

}  // namespace

void rope_store(Queue& queue, const Rotation& job) {
  const Pages& cache = job.cache;
  const int group = job.queries.width / cache.key_dim / cache.heads;
  // Few tokens are done soonest by many warps. For many, fewer work the angles out.
  const int each = job.out.count <= 64 ? at_once_for(cache.dim()) : 8;
  const dim3 blocks(job.out.count, ceil_div(cache.heads * ceil_div(group, each), kWarps));
  with_dim(cache.dim(), [&]<int kDim>(std::integral_constant<int, kDim>) {
    launch(queue, "rope", rope_kernel<kDim>, {blocks, kWarps * kWarp}, job, group, each);
  });
}

}  // namespace quern::cuda
