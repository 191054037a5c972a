#include "backends/cuda/kernels/rope.cuh"

namespace quern::cuda {
namespace {

// The grid is tokens × key heads.
template <int kDim>
__global__ void __launch_bounds__(kRopeThreads)
    rope_kernel(Stamp stamp, const __grid_constant__ Rotation job, int group) {
  __shared__ __align__(16) NewHeads<kDim> heads;
  const int row = blockIdx.x;
  const int key_head = blockIdx.y;
  const int width = job.cache.key_dim;
  const TokenEntry token = job.step.tokens[row];
  const Rotator<kDim> rotator(job, token.position);
  begin(stamp);
  for (int first = 0; first < group; first += kRopeHeads) {
    const int first_head = key_head * group + first;
    float* out = job.out[row] + first_head * width;
    rotator.rotate(row, key_head, first_head, group - first, heads,
                   [&](int head, int dim, float x) {
                     if (head < group - first && dim < width) out[head * width + dim] = x;
                   });
    __syncthreads();
  }
  if (warp_id() < 2) store_new(job.cache, token, key_head, heads, warp_id() == 0);
}

}  // namespace

void rope_store(Queue& queue, const Rotation& job) {
  const Pages& cache = job.cache;
  with_dim(cache.dim(), [&]<int kDim>(std::integral_constant<int, kDim>) {
    launch(queue, "rope", rope_kernel<kDim>, {dim3(job.out.count, cache.heads), kRopeThreads}, job,
           job.queries.width / cache.key_dim / cache.heads);
  });
}

}  // namespace quern::cuda
