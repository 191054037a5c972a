// From a token's row to its experts, and from their results back to one row.
#include "backends/cuda/kernels/stage.cuh"

namespace quern::cuda {
namespace {

constexpr int kScoringWarps = 4;

QUERN_DEVICE float dot(float4 a, float4 b, float sum) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// The router's product, in f32. A block's threads split the columns of some experts × some tokens.
// The order of each sum is the same whatever their numbers.
template <int kExperts, int kTokens>
__global__ void __launch_bounds__(kScoringWarps* kWarp)
    score_kernel(Stamp stamp, Operand in, Rows router, Rows logits) {
  constexpr int kSums = (kExperts + 1) * kTokens;  // the last are of squares
  constexpr int kStride = 4 * kScoringWarps * kWarp;
  constexpr int kAtOnce = kTokens == 1 ? 4 : kTokens < 8 ? 2 : 1;
  const int first_token = blockIdx.x * kTokens;
  const int first_expert = blockIdx.y * kExperts;
  if (blockIdx.x == 0 && warp_id() == 0) {
    prefetch(router[first_expert], min(kExperts, router.count - first_expert) * router.pitch() * 4);
  }
  prefetch_norm(in);
  begin(stamp);

  float sums[kSums] = {};
#pragma unroll 1
  for (int first = 4 * threadIdx.x; first < router.width; first += kAtOnce * kStride) {
#pragma unroll
    for (int part = 0; part < kAtOnce; ++part) {
      const int column = first + part * kStride;
      const auto read = [&](const float* row) {
        return column < router.width ? as<float4>(row + column) : float4{};
      };
      const float4 norm = in.norm != nullptr ? read(in.norm) : float4{1, 1, 1, 1};
      float4 weights[kExperts];
#pragma unroll
      for (int i = 0; i < kExperts; ++i) {
        weights[i] = read(router[min(first_expert + i, router.count - 1)]);
      }
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        float4 x = read(in.rows[min(first_token + token, logits.count - 1)]);
        sums[kExperts * kTokens + token] = dot(x, x, sums[kExperts * kTokens + token]);
        x = {x.x * norm.x, x.y * norm.y, x.z * norm.z, x.w * norm.w};
#pragma unroll
        for (int i = 0; i < kExperts; ++i) {
          sums[i * kTokens + token] = dot(weights[i], x, sums[i * kTokens + token]);
        }
      }
    }
  }

  // Every four lanes hand their sums to the thread that adds that sum up.
  __shared__ float parts[kSums][kScoringWarps * 8 + 1];
  __shared__ float totals[kSums];
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    const float sum = across_lanes<4>(sums[i], Sum());
    if (threadIdx.x % 4 == 0) parts[i][threadIdx.x / 4] = sum;
  }
  __syncthreads();
  if (threadIdx.x < kSums) {
    float total = 0;
#pragma unroll
    for (int i = 0; i < kScoringWarps * 8; ++i) total += parts[threadIdx.x][i];
    totals[threadIdx.x] = total;
  }
  __syncthreads();
  const int token = threadIdx.x % kTokens;
  const int expert = first_expert + threadIdx.x / kTokens;
  if (threadIdx.x < kExperts * kTokens && expert < logits.width &&
      first_token + token < logits.count) {
    const float squares = totals[kExperts * kTokens + token];
    const float scale = in.norm != nullptr ? rsqrtf(squares / router.width + in.epsilon) : 1;
    logits[first_token + token][expert] = totals[threadIdx.x] * scale;
  }
}

/// A NaN ranks below every number, and above what is out of the running.
QUERN_DEVICE uint64_t rank_of_score(float score, int id) {
  return rank_of(isnan(score) ? 1 : order_of(score), id);
}

QUERN_DEVICE int count_better(const uint64_t* ranks, int count, uint64_t own) {
  int better = 0;
#pragma unroll 16
  for (int i = 0; i < count; ++i) better += ranks[i] > own;
  return better;
}

// A block chooses for one token, with a thread for each expert. An expert's slot is the number of
// experts that are better.
__global__ void choose_kernel(Stamp stamp, const __grid_constant__ Choice job) {
  __shared__ uint64_t ranks[kMaxExperts];
  __shared__ uint64_t group_ranks[kMaxExperts / 2];
  __shared__ float leaders[kMaxExperts / 2][2];
  const int token = blockIdx.x;
  const int expert = threadIdx.x;
  const int experts = job.logits.width;
  const bool real = expert < experts;
  const float bias = real && job.bias != nullptr ? job.bias[expert] : 0;
  begin(stamp);

  const float logit = real ? job.logits[token][expert] : -INFINITY;
  float score;
  if (job.softmax) {
    score = expf(logit - across_block(logit, Max()));
    score /= across_block(score, Sum());
  } else {
    score = 1 / (1 + expf(-logit));
  }
  uint64_t rank = real ? rank_of_score(score + bias, expert) : 0;
  ranks[expert] = rank;
  __syncthreads();

  if (job.groups_used < job.groups) {
    const int size = experts / job.groups;
    const int group = real ? expert / size : 0;
    const int place = count_better(ranks + group * size, size, rank);
    if (real && place < 2) leaders[group][place] = score + bias;
    __syncthreads();
    const uint64_t group_rank = rank_of_score(leaders[group][0] + leaders[group][1], group);
    if (real && place == 0) group_ranks[group] = group_rank;
    __syncthreads();
    if (count_better(group_ranks, job.groups, group_rank) >= job.groups_used) rank = 0;
    ranks[expert] = rank;
    __syncthreads();
  }

  const int slot = count_better(ranks, experts, rank);
  const bool chosen = rank != 0 && slot < job.ids.width;
  if (chosen) job.ids[token][slot] = __int_as_float(expert);
  const float total = job.renormalize ? across_block(chosen ? score : 0, Sum()) : 1;
  if (chosen) job.weights[token][slot] = score * (total != 0 ? job.scale / total : job.scale);
}

/// The sum over the threads before this one.
QUERN_DEVICE int sum_before(int value) {
  __shared__ int of_warp[kWarp];
  int sum = value;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int other = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane_id() >= distance) sum += other;
  }
  if (lane_id() == kWarp - 1) of_warp[warp_id()] = sum;
  __syncthreads();
  sum += __reduce_add_sync(kAllLanes, lane_id() < warp_id() ? of_warp[lane_id()] : 0);
  __syncthreads();
  return sum - value;
}

// One block sorts all slots by expert: count, prefix sum, scatter. The order within an expert
// varies from run to run, which changes nothing: a result does not depend on its place.
__global__ void __launch_bounds__(kMaxExperts)
    group_kernel(Stamp stamp, Slots slots, int tile_width, Grouping out) {
  __shared__ int counts[kMaxExperts];
  const int own = threadIdx.x;
  counts[own] = 0;
  __syncthreads();
  begin(stamp);
#pragma unroll 4
  for (int slot = threadIdx.x; slot < slots.count(); slot += blockDim.x) {
    const int expert = expert_of(slots, slot / slots.ids.width, slot % slots.ids.width);
    if (expert >= 0) atomicAdd(&counts[expert], 1);
  }
  __syncthreads();

  const int count = counts[own];
  const int tiles = ceil_div(count, tile_width);
  const int first_place = sum_before(round_up(count, int{kOctet}));
  const int first_tile = sum_before(tiles);
  for (int i = 0; i < tiles; ++i) {
    out.tiles[first_tile + i] = {own, first_place + i * tile_width,
                                 min(tile_width, count - i * tile_width)};
  }
  if (own == blockDim.x - 1) *out.tile_count = first_tile + tiles;
  counts[own] = first_place;
  __syncthreads();
#pragma unroll 4
  for (int slot = threadIdx.x; slot < slots.count(); slot += blockDim.x) {
    const int expert = expert_of(slots, slot / slots.ids.width, slot % slots.ids.width);
    out.places[slot] = expert >= 0 ? atomicAdd(&counts[expert], 1) : -1;
  }
}

// A thread mixes four columns of one token, eight slots at a time so that their reads overlap.
__global__ void mix_kernel(Stamp stamp, const __grid_constant__ Mixing job) {
  constexpr int kAtOnce = 8;
  const int token = blockIdx.x;
  const int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  const int slots = job.weights.width;
  int places[kAtOnce];
  float weights[kAtOnce];
  const auto look_up = [&](int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int slot = token * slots + min(first + i, slots - 1);
      places[i] = job.places != nullptr ? __ldcg(&job.places[slot])
                  : expert_of(job.slots, token, slot - token * slots) < 0 ? -1
                                                                          : slot;
      if (first + i >= slots) places[i] = -1;
      weights[i] = __ldcg(&job.weights[token][slot - token * slots]);
    }
  };
  look_up(0);
  begin(stamp);
  if (column >= job.out.width) return;

  const bool adds = job.residual.data != nullptr;
  const float4 base = adds ? as<float4>(job.residual[token] + column) : float4{};
  float sums[4] = {};
  for (int first = 0; first < slots; first += kAtOnce) {
    if (first > 0) look_up(first);
    float4 results[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      results[i] = as<float4>(job.results[max(places[i], 0)] + column);
#pragma unroll
    for (int i = 0; i < 4 * kAtOnce; ++i) {
      if (places[i / 4] < 0) continue;
      sums[i % 4] = fmaf(weights[i / 4], (&results[i / 4].x)[i % 4], sums[i % 4]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sums[i] = column + i < job.out.width ? fmaf(job.scale, sums[i], (&base.x)[i]) : 0;
  }
  as<float4>(job.out[token] + column) = {sums[0], sums[1], sums[2], sums[3]};
}

}  // namespace

void score_experts(Queue& queue, const Operand& operand, Rows router, Rows logits) {
  const auto run = [&](auto kernel, int experts, int tokens) {
    const dim3 blocks(ceil_div(logits.count, tokens), ceil_div(logits.width, experts));
    launch(queue, "score", kernel, {blocks, kScoringWarps * kWarp}, operand, router, logits);
  };
  if (logits.count <= 4) return run(score_kernel<1, 1>, 1, 1);
  if (logits.count <= 128) return run(score_kernel<4, 4>, 4, 4);
  run(score_kernel<8, 8>, 8, 8);
}

void choose_experts(Queue& queue, const Choice& choice) {
  launch(queue, "choose", choose_kernel,
         {dim3(choice.logits.count), round_up(choice.logits.width, kWarp)}, choice);
}

void group_slots(Queue& queue, const Slots& slots, int tile_width, const Grouping& out) {
  const int threads =
      std::min(kMaxExperts, round_up(std::max(slots.experts, slots.count()), kWarp));
  launch(queue, "group", group_kernel, {dim3(1), threads}, slots, tile_width, out);
}

void mix_experts(Queue& queue, const Mixing& mixing) {
  constexpr int kThreads = 128;
  const dim3 blocks(mixing.out.count, ceil_div(mixing.out.width, 4 * kThreads));
  launch(queue, "mix", mix_kernel, {blocks, kThreads}, mixing);
}

}  // namespace quern::cuda
