// The product for prompts on Hopper, and for many generated tokens with a tall matrix.
//
// One block stays on each processor and works through items of 16 panels × 64 tokens. Each warp
// turns its own panel into registers, and four warps at a time multiply theirs by the activations
// in shared memory, while the other twelve prepare. The copy engine fills a ring of stages:
//
//   stage:  | a chunk of 8 octets of activations | the chunk of panel 0 | ... | of panel 15 |
//
// A warp that is done with a stage orders its own next chunk, and the last to be done orders the
// activations, so no warp ever waits for another to read. The ring runs on from item to item.
// A tile with few tokens, as an expert's often is, is multiplied only 16 or 32 wide.
//
// Generated tokens get the bits of product_mma.cu: Hopper's `wgmma` and `mma` add alike, and a warp
// takes the splits of its panel in turn.
#include "backends/cuda/kernels/copies.cuh"
#include "backends/cuda/kernels/product.cuh"

namespace quern::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kOctets = kWideTile / kOctet;
constexpr int kTileBytes = kOctets * kOctetBytes;
constexpr int kSharedBytes = 224 << 10;

template <Format kFormat>
constexpr int kStageBytes = kTileBytes + kWarps * Chunk<kFormat>::kBytes;
template <Format kFormat>
constexpr int kStages = kSharedBytes / kStageBytes<kFormat>;
/// `mma` has another way with weights that take two terms, and grids leave no registers for splits.
template <Format kFormat>
constexpr bool kLikeMma = Chunk<kFormat>::kTerms == 1 && !kIsGrid<kFormat>;

#if QUERN_WGMMA

template <Format kFormat, int kUsed>
QUERN_DEVICE void add_chunk(Format format, const std::byte* weights, const std::byte* activations,
                            Sums (&sums)[kUsed], Sums (&total)[kUsed]) {
  using Weights = Chunk<kFormat>;
  constexpr int kSteps = kChunk / kStep / Weights::kBlocks;
  constexpr int kBatch = std::min<int>(kSteps, 4 / Weights::kTerms);
  const SharedOperand x = SharedOperand::swizzled(activations, kOctetBytes);
  const auto finish = [&](float2 scale) {
    await_batches<0>();
    pin(sums);
    add_scaled(total, scale, sums);
    pin(total);
  };

  Weights chunk(format);
  chunk.read_header(Shared(), weights);
#pragma unroll
  for (int block = 0; block < Weights::kBlocks; ++block) {
    if constexpr (Weights::kOffsets) {
      Fragment a = chunk.offsets(block);
      pin(a);
      open_batch();
      wgmma<kUsed>(sums, a, x + kChunk / kStep * WgmmaOrder::kStepBytes, true);
      close_batch();
    }
#pragma unroll
    for (int first = 0; first < kSteps; first += kBatch) {
      Fragment a[kBatch][Weights::kTerms];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        chunk.read_codes(Shared(), weights, block * kSteps + first + i);
        chunk.weights(block * kSteps + first + i, a[i]);
#pragma unroll
        for (Fragment& term : a[i]) pin(term);
      }
      if constexpr (Weights::kOffsets) {
        if (first == 0) finish(chunk.minus_block_offset(block));
      }
      open_batch();
#pragma unroll
      for (int i = 0; i < kBatch * Weights::kTerms; ++i) {
        const int step = block * kSteps + first + i / Weights::kTerms;
        wgmma<kUsed>(sums, a[i / Weights::kTerms][i % Weights::kTerms],
                     x + step * WgmmaOrder::kStepBytes, first + i == 0);
      }
      close_batch();
      await_batches<1>();
    }
    finish(chunk.block_scale(block));
  }
}

/// The chunks that a warp has yet to order.
struct Orders {
  int item;
  int chunks_left;
  int activation_bytes;
  const std::byte* weights;
  const std::byte* activations;
};

#endif

/// Each target has a kernel, and they run side by side: the first waits for the inputs of all.
struct Relay {
  bool follows;
  bool leads;
};

template <Format kFormat>
__global__ void __launch_bounds__(kWarps* kWarp, 1)
    product_kernel(Stamp stamp, const __grid_constant__ Product product, Relay relay) {
#if QUERN_WGMMA
  constexpr int kChunkBytes = Chunk<kFormat>::kBytes;
  extern __shared__ __align__(256) std::byte ring[];
  __shared__ Arrivals filled[kStages<kFormat>];
  __shared__ unsigned readers_done[kStages<kFormat>];
  __shared__ Orders all_orders[kWarps];
  const Target& target = product.targets[0];
  const Matrix& matrix = target.matrix;
  const int warp = uniform_warp_id();
  const int row_blocks = ceil_div(matrix.panels, int{kWarps});
  const int tiles = tile_count(product);
  const int items = row_blocks * tiles;
  const auto activations_of = [&](int stage) { return ring + stage * kStageBytes<kFormat>; };
  const auto weights_of = [&](int stage) {
    return activations_of(stage) + kTileBytes + warp * kChunkBytes;
  };

  // For one lane of each warp.
  const auto order = [&](int stage, bool with_activations) {
    Orders next = all_orders[warp];
    if (next.chunks_left == 0) {
      next.item += gridDim.x;
      if (next.item >= items) return;
      const Item item = item_at(next.item, row_blocks, tiles);
      const Tile tile = tile_at(product, item.tile);
      next = {next.item, matrix.chunks, ceil_div(tile.count, int{kOctet}) * kOctetBytes,
              matrix.panel(tile.group, min(item.row_block * kWarps + warp, matrix.panels - 1)),
              staged_chunk(product.staged, 0, tile.first)};
    }
    const int bytes = chunk_bytes<kFormat>(matrix.format);
    filled[stage].copy(weights_of(stage), next.weights, bytes);
    if (with_activations) {
      filled[stage].copy(activations_of(stage), next.activations, next.activation_bytes);
    }
    all_orders[warp] = {next.item, next.chunks_left - 1, next.activation_bytes,
                        next.weights + bytes,
                        next.activations + int64_t{product.staged.octets} * kOctetBytes};
  };

  if (threadIdx.x < kStages<kFormat>) {
    filled[threadIdx.x].expect(kWarps + 1);
    readers_done[threadIdx.x] = 0;
  }
  __syncthreads();
  if (!relay.follows) await_inputs();
  if (relay.leads) admit_next();
  note_time(stamp);
  if (lane_id() == 0) {
    all_orders[warp] = {int(blockIdx.x - gridDim.x)};
#pragma unroll 1
    for (int stage = 0; stage < kStages<kFormat>; ++stage) order(stage, warp == 0);
  }
  __syncwarp();

  unsigned turn = 0;
  const auto multiply = [&]<int kUsed>(Sums(&total)[kUsed], int chunks) {
    Sums sums[kUsed] = {};
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, ++turn) {
      const int stage = turn % kStages<kFormat>;
      filled[stage].await(turn / kStages<kFormat>);
      add_chunk<kFormat>(matrix.format, weights_of(stage), activations_of(stage), sums, total);
      __syncwarp();
      if (lane_id() == 0) order(stage, atomicInc(&readers_done[stage], kWarps - 1) == kWarps - 1);
      __syncwarp();
    }
  };
  const auto multiply_splits = [&]<int kUsed>(Sums(&total)[kUsed]) {
    if (!kLikeMma<kFormat>) return multiply(total, matrix.chunks);
    const int bits = __ffs(product.splits) - 1;
#pragma unroll 1
    for (int split = 0; split < product.splits; ++split) {
      Sums part[kUsed] = {};
      multiply(part, (matrix.chunks * (split + 1) >> bits) - (matrix.chunks * split >> bits));
#pragma unroll
      for (int i = 0; i < 4 * kUsed; ++i) {
        float& sum = total[i / 4][i % 4];
        sum = (split > 0 ? sum : -0.0F) + part[i / 4][i % 4];
      }
    }
  };
  // An item's width is read an item ahead, so that nothing waits for it.
  const auto count_of = [&](int index) {
    return index < items ? tile_at(product, item_at(index, row_blocks, tiles).tile).count : 0;
  };
  int next_count = count_of(blockIdx.x);
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const int count = __shfl_sync(kAllLanes, next_count, 0);
    next_count = count_of(index + gridDim.x);
    Sums total[kOctets] = {};
    if (count <= 2 * kOctet) {
      multiply_splits(as<Sums[2]>(total));
    } else if (count <= 4 * kOctet) {
      multiply_splits(as<Sums[4]>(total));
    } else {
      multiply(total, matrix.chunks);
    }
    const Item item = item_at(index, row_blocks, tiles);
    write_results(target, item.row_block * kWarps + warp, tile_at(product, item.tile), total,
                  [&](int place) { return product.staged.scales[place]; });
    __syncwarp();
  }
  // The next kernel waits for this one alone.
  if (relay.follows) await_inputs();
#else
  __trap();
#endif
}

struct Variant {
  void (*kernel)(Stamp, Product, Relay) = nullptr;
  int shared_bytes = 0;
  bool like_mma = false;
};

template <Format kFormat>
Variant variant_for() {
  if constexpr (is_float(kFormat)) {
    return {};
  } else {
    return {product_kernel<kFormat>, kStages<kFormat> * kStageBytes<kFormat>, kLikeMma<kFormat>};
  }
}

template <size_t... kIndex>
Variant variant_for(Format format, std::index_sequence<kIndex...>) {
  return std::array{
      variant_for<kernel_format(static_cast<Format>(kIndex))>()...}[static_cast<size_t>(format)];
}

Variant variant_for(Format format) {
  return variant_for(format, std::make_index_sequence<kFormats.size()>());
}

}  // namespace

bool suits_wgmma(const Gpu& gpu, const Matrix& matrix) {
  // An item takes as long whether or not the other processors have one.
  const int items = ceil_div(matrix.panels, kWarps);
  const bool busy = 3 * items >= 2 * round_up(items, gpu.processors);
  return gpu.wgmma && busy && variant_for(matrix.format).like_mma;
}

void multiply_wgmma(Queue& queue, const Product& product) {
  Product single = product;
  for (int i = 0; i < product.target_count; ++i) {
    single.targets[0] = product.targets[i];
    const Matrix& matrix = single.targets[0].matrix;
    const Variant variant = variant_for(matrix.format);
    const int items = ceil_div(matrix.panels, kWarps) * product.most_tiles;
    launch(queue, matrix.gated ? "gated wgmma" : "wgmma", variant.kernel,
           {dim3(std::min(items, queue.gpu.processors)), kWarps * kWarp, variant.shared_bytes},
           single, Relay{.follows = i > 0, .leads = i + 1 < product.target_count});
  }
}

}  // namespace quern::cuda
