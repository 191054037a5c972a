#include "backends/cuda/kernels/stage.cuh"

namespace quern::cuda {
namespace {

// A block stages one row, and writes it to each of its places.
template <typename Order, bool kNorm>
__global__ void __launch_bounds__(kStagingWarps* kWarp)
    stage_kernel(Stamp stamp, Staging job, const int* places, Staged out) {
  __shared__ int own_places[kMaxExperts];
  prefetch_norm(job.operand);
  // Rows that are sorted were grouped well before.
  const int sorted_row = job.sorted && places != nullptr ? __ldcg(&places[blockIdx.x]) : blockIdx.x;
  begin(stamp);
  if (sorted_row < 0) return;
  for (int copy = threadIdx.x; copy < job.copies; copy += blockDim.x) {
    own_places[copy] =
        job.sorted || places == nullptr ? sorted_row : places[blockIdx.x * job.copies + copy];
  }
  const float scale = stage_row<Order, kNorm>(
      job.operand, sorted_row, blockDim.x / kWarp, [&](int chunk, uint4 pairs, half sum) {
#pragma unroll 1
        for (int copy = 0; copy < job.copies; ++copy) {
          const int place = own_places[copy];
          if (place < 0) continue;
          Order::write(pairs, sum, staged_chunk(out, chunk, place), place & (kOctet - 1));
        }
      });
  for (int copy = threadIdx.x; copy < job.copies; copy += blockDim.x) {
    if (own_places[copy] >= 0) out.scales[own_places[copy]] = scale;
  }
}

template <typename Order>
auto kernel_for(const Operand& operand) {
  return operand.norm != nullptr ? stage_kernel<Order, true> : stage_kernel<Order, false>;
}

}  // namespace

void stage(Queue& queue, const Staging& staging, const int* places, const Staged& out) {
  const Operand& operand = staging.operand;
  const int chunks = ceil_div(operand.rows.width, kChunk);
  const int chunks_each =
      !out.for_wgmma ? 1 : WgmmaOrder::kAtOnce / (operand.norm != nullptr ? 2 : 1);
  const int warps = std::min(ceil_div(chunks, chunks_each), kStagingWarps);
  launch(queue, "stage",
         out.for_wgmma ? kernel_for<WgmmaOrder>(operand) : kernel_for<MmaOrder>(operand),
         {dim3(staging.rows), warps * kWarp}, staging, places, out);
}

}  // namespace quern::cuda
