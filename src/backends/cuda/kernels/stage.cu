#include "backends/cuda/kernels/stage.cuh"

namespace quern::cuda {
namespace {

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
      for (int i = 0; i < kChunks; ++i) squares = chunks[i].weigh(weights[i], squares);
    }
    return squares;
  }
};

/// A block stages a row, calls `write(chunk, narrowed)` from every lane, and returns the row's
/// scale.
template <typename Order, bool kNorm, typename Write>
QUERN_DEVICE float stage_row(const Operand& operand, int row, const Write& write) {
  Batch<Order, kNorm> batch;
  const int warps = blockDim.x / kWarp;
  const int chunks = ceil_div(operand.rows.width, int{kChunk});
  const int round = batch.kChunks * warps;
  float peak = 0;
  float squares = 0;
  int first = warp_id() - round;
#pragma unroll 1
  do {
    first += round;
    squares += batch.read(operand, row, first, warps);
#pragma unroll
    for (const Eight& chunk : batch.chunks) peak = fmaxf(peak, chunk.peak());
  } while (first + round < chunks);

  __shared__ uint32_t peaks[kWarp];
  __shared__ float all_squares[kWarp];
  const uint32_t warp_peak = __reduce_max_sync(kAllLanes, __float_as_uint(peak));
  if constexpr (kNorm) squares = across_lanes(squares, Sum());
  if (lane_id() == 0) peaks[warp_id()] = warp_peak;
  if (kNorm && lane_id() == 0) all_squares[warp_id()] = squares;
  __syncthreads();
  const Shrink shrink(lane_id() < warps ? peaks[lane_id()] : 0);

  // Backwards, since the last batch is still at hand.
#pragma unroll 1
  while (true) {
#pragma unroll
    for (int i = 0; i < batch.kChunks; ++i) {
      const int chunk = first + i * warps;
      if (chunk >= chunks) break;
      write(chunk, Order::sorted(batch.chunks[i].template narrow<Order>(shrink.factor())));
    }
    if ((first -= round) < 0) break;
    batch.read(operand, row, first, warps);
  }
  if constexpr (!kNorm) return shrink.undo();
  return shrink.undo(operand, lane_id() < warps ? all_squares[lane_id()] : 0);
}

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
  const float scale =
      stage_row<Order, kNorm>(job.operand, sorted_row, [&](int chunk, const Narrowed& x) {
#pragma unroll 1
        for (int copy = 0; copy < job.copies; ++copy) {
          const int place = own_places[copy];
          if (place < 0) continue;
          Order::write(x, staged_chunk(out, chunk, place), place & (kOctet - 1));
        }
      });
  for (int copy = threadIdx.x; copy < job.copies; copy += blockDim.x) {
    if (own_places[copy] >= 0) out.scales[own_places[copy]] = scale;
  }
}

constexpr int kHeadWarps = 4;

// A warp stages one head of one row. It may start at any column.
template <typename Order>
__global__ void __launch_bounds__(kHeadWarps* kWarp)
    heads_kernel(Stamp stamp, Rows in, int heads, int columns, Rows passed, Staged out) {
  const int head = blockIdx.y * kHeadWarps + warp_id();
  const int width = in.width / heads;
  const int place = head * round_up(in.count, int{kOctet}) + blockIdx.x;
  const int chunks = ceil_div(columns, int{kChunk});
  const float* x = in[blockIdx.x] + head * width;
  const auto read = [&](int chunk) {
    const auto at = [&](int i) {
      const int column = chunk * kChunk + Order::column(i);
      return column < columns ? x[column] : 0;
    };
    return Eight{{{at(0), at(1)}, {at(2), at(3)}, {at(4), at(5)}, {at(6), at(7)}}};
  };
  begin(stamp);
  if (head >= heads) return;

  float peak = 0;
#pragma unroll 2
  for (int chunk = 0; chunk < chunks; ++chunk) peak = fmaxf(peak, read(chunk).peak());
  const Shrink shrink(__float_as_uint(peak));
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    Order::write(Order::sorted(read(chunk).template narrow<Order>(shrink.factor())),
                 staged_chunk(out, chunk, place), place & (kOctet - 1));
  }
  if (lane_id() == 0) out.scales[place] = shrink.undo();
  float* end = passed[blockIdx.x] + (head + 1) * (passed.width / heads);
  for (int i = columns + lane_id(); i < width; i += kWarp) end[i - width] = x[i];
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
      out.like_mma ? 1 : WgmmaOrder::kAtOnce / (operand.norm != nullptr ? 2 : 1);
  const int warps = std::min(ceil_div(chunks, chunks_each), kStagingWarps);
  const auto kernel = !out.for_wgmma ? kernel_for<MmaOrder>(operand)
                      : out.like_mma ? kernel_for<MixedOrder>(operand)
                                     : kernel_for<WgmmaOrder>(operand);
  launch(queue, "stage", kernel, {dim3(staging.rows), warps * kWarp}, staging, places, out);
}

void stage_heads(Queue& queue, Rows in, int heads, int columns, Rows passed, const Staged& out) {
  launch(queue, "stage", out.for_wgmma ? heads_kernel<WgmmaOrder> : heads_kernel<MmaOrder>,
         {dim3(in.count, ceil_div(heads, kHeadWarps)), kHeadWarps * kWarp}, in, heads, columns,
         passed, out);
}

}  // namespace quern::cuda
