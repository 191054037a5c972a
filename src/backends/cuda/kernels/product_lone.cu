// The product for one token, or for each slot of a few. It gives the bits of product_mma.cu.
//
// Here the time goes into starting and ending, so one large block on each processor does it all: it
// stages the token once, its warps take the splits of a run of panels in turn, and they meet once.
//
//             | split 0 | split 1 | split 2 | split 3 |
//   panel 0   | warp 0  | warp 1  | warp 2  | warp 3  |   -> added left to right by warp 0
//   panel 1   | warp 4  | warp 5  | warp 6  | warp 7  |   -> by warp 1
//
// The grid is runs of panels × slots × tokens.
#include "backends/cuda/kernels/warp_product.cuh"

namespace quern::cuda {
namespace {

/// Splits of panels in one block.
constexpr int kMostParts = 128;
/// Two blocks of so many warps do not fit on one processor, so a grid spreads over all of them.
constexpr int kFewestWarps = 16;

/// The panels of all targets are numbered on.
struct Division {
  int ends[Product::kMostTargets];
  int panels_each;
  int split_bits;
  int lead;  ///< the bytes that a warp asks for ahead
};

struct TargetPanel {
  const Target& target;
  int panel;
};

QUERN_DEVICE TargetPanel panel_at(const Product& product, const Division& division, int index) {
  const int which = (index >= division.ends[0]) + (index >= division.ends[1]);
  return {product.targets[which], index - (which > 0 ? division.ends[which - 1] : 0)};
}

__global__ void __launch_bounds__(kStagingWarps* kWarp, 1)
    lone_kernel(Stamp stamp, const __grid_constant__ Product product,
                const __grid_constant__ Division division) {
  extern __shared__ __align__(16) std::byte staged[];
  __shared__ float2 results[kMostParts][kHalfPanel];
  const int warp = uniform_warp_id();
  const int warps = blockDim.x / kWarp;
  const int place = blockIdx.z * gridDim.y + blockIdx.y;
  const int first_panel = blockIdx.x * division.panels_each;
  const int panels = min(division.panels_each, division.ends[2] - first_panel);
  const int parts = panels << division.split_bits;

  prefetch_norm(product.operand);
  if (!product.slots_settled) await_inputs(stamp);
  const Slots& slots = product.slots;
  const int group = slots.experts > 0 ? expert_of(slots, blockIdx.z, blockIdx.y) : 0;
  const auto run_of = [&](int part) {
    const auto [target, panel] =
        panel_at(product, division, first_panel + (part >> division.split_bits));
    return Run::of(target.matrix, group, panel, part, division.split_bits);
  };
  if (group >= 0 && warp < parts) run_of(warp).request(division.lead);
  if (product.slots_settled) await_inputs(stamp);
  admit_next();
  if (group < 0) return;

  const int row = product.row_for_each_slot ? place : blockIdx.z;
  const auto write = [&](int chunk, uint4 pairs, half sum) {
    MmaOrder::write(pairs, sum, staged + chunk * kStagedBytes, 0, 1);
  };
  const float scale = product.operand.norm != nullptr
                          ? stage_row<MmaOrder, true>(product.operand, row, warps, write)
                          : stage_row<MmaOrder, false>(product.operand, row, warps, write);
  __syncthreads();

#pragma unroll 1
  for (int part = warp; part < parts; part += warps) {
    const Run run = run_of(part);
    Sums total[1] = {};
    run.add(Activations<1>{staged + run.first_chunk * kStagedBytes, kStagedBytes}, total);
    if (lane_id() % 4 == 0) results[part][lane_id() / 4] = {total[0][0], total[0][2]};
  }
  __syncthreads();

#pragma unroll 1
  for (int index = warp; index < panels; index += warps) {
    const auto* splits = &results[index << division.split_bits];
    float2 sum = splits[0][lane_id() / 4];
#pragma unroll
    for (int split = 1; split < Product::kWarps; ++split) {
      if (split >= product.splits) continue;
      sum = {sum.x + splits[split][lane_id() / 4].x, sum.y + splits[split][lane_id() / 4].y};
    }
    Sums total[] = {{sum.x, 0, sum.y, 0}};
    const auto [target, panel] = panel_at(product, division, first_panel + index);
    write_results(target, panel, {group, place, 1}, total, [&](int) { return scale; });
  }
}

}  // namespace

void multiply_lone(Queue& queue, const Product& product) {
  if (product.places == 0) return;
  Division division = {.split_bits = std::countr_zero<unsigned>(product.splits)};
  int panels = 0;
  for (int i = 0; i < Product::kMostTargets; ++i) {
    if (i < product.target_count) panels += product.targets[i].matrix.panels;
    division.ends[i] = panels;
  }
  const int blocks_wanted = std::max(queue.gpu.processors / product.places, 1);
  division.panels_each = std::min(ceil_div(panels, blocks_wanted), kMostParts / product.splits);
  // Warps that would have nothing to do leave their room to the next kernel.
  const int chunks = product.targets[0].matrix.chunks;
  const int warps = std::clamp(std::max(division.panels_each * product.splits, chunks),
                               kFewestWarps, kStagingWarps);
  division.lead = lead_for(std::min(warps, division.panels_each * product.splits));

  const int slots = std::max(product.slots.ids.width, 1);
  const dim3 blocks(ceil_div(panels, division.panels_each), slots, product.places / slots);
  launch(queue, product.targets[0].matrix.gated ? "gated product" : "product", lone_kernel,
         {blocks, warps * kWarp, chunks * kStagedBytes}, product, division);
}

}  // namespace quern::cuda
