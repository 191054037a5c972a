// From a token's row to its experts, and from their results back to one row.
#include "backends/cuda/kernels/choice.cuh"
#include "backends/cuda/kernels/device.cuh"

namespace quern::cuda {
namespace {

constexpr int kScoringWarps = 4;

QUERN_DEVICE float dot(float4 a, float4 b, float sum) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// The router's product, in f32. A block's threads split the columns of some experts × some tokens.
// The order of each sum is the same whatever their numbers. A share comes after the last expert.
// The bounds leave it registers to read all of its inputs at once.
template <int kExperts, int kTokens>
__global__ void __launch_bounds__(kScoringWarps* kWarp, 4)
    score_kernel(Stamp stamp, const __grid_constant__ Scoring job) {
  admit_next();
  const Operand& in = job.in;
  const Rows& router = job.router;
  const int width = in.rows.width;
  constexpr int kSums = (kExperts + 1) * kTokens;  // the last are of squares
  constexpr int kStride = 4 * kScoringWarps * kWarp;
  constexpr int kAtOnce = kTokens == 1 ? 4 : kTokens < 8 ? 2 : 1;
  const int first_token = blockIdx.x * kTokens;
  const int first_expert = blockIdx.y * kExperts;

  float4 norms[kAtOnce];
  float4 weights[kAtOnce][kExperts];
  const auto read = [&](const float* row, int column) {
    return column < width ? as<float4>(row + column) : float4{};
  };
  const auto row_of = [&](int expert) {
    return expert >= router.count && job.share != nullptr ? job.share
                                                          : router[min(expert, router.count - 1)];
  };
  const auto read_weights = [&](int first) {
#pragma unroll
    for (int part = 0; part < kAtOnce; ++part) {
      const int column = first + part * kStride;
      norms[part] = in.norm != nullptr ? read(in.norm, column) : float4{1, 1, 1, 1};
#pragma unroll
      for (int i = 0; i < kExperts; ++i) {
        weights[part][i] = read(row_of(first_expert + i), column);
      }
    }
  };
  int first = 4 * threadIdx.x;
  const int token = threadIdx.x % kTokens;
  const int expert = first_expert + threadIdx.x / kTokens;
  const float bias = job.bias != nullptr && expert < router.count ? job.bias[expert] : 0;
  read_weights(first);
  const float* inputs = at_once(in.rows[first_token] + first);
  const unsigned last_row = in.rows.count - 1 - first_token;
  int left = at_once(width - first);
  insist_on(inputs + left);
  await_inputs();

  float sums[kSums] = {};
#pragma unroll 1
  while (true) {
#pragma unroll
    for (int part = 0; part < kAtOnce; ++part) {
#pragma unroll
      for (int row = 0; row < kTokens; ++row) {
        const float4 norm = norms[part];
        const float* own = inputs + min(unsigned(row), last_row) * in.rows.pitch();
        float4 x = part * kStride < left ? as<float4>(own + part * kStride) : float4{};
        sums[kExperts * kTokens + row] = dot(x, x, sums[kExperts * kTokens + row]);
        x = {x.x * norm.x, x.y * norm.y, x.z * norm.z, x.w * norm.w};
#pragma unroll
        for (int i = 0; i < kExperts; ++i) {
          sums[i * kTokens + row] = dot(weights[part][i], x, sums[i * kTokens + row]);
        }
      }
    }
    if (first == 0) note_time(stamp);
    if ((left -= kAtOnce * kStride) <= 0) break;
    read_weights(first += kAtOnce * kStride);
    inputs += kAtOnce * kStride;
  }

  // Every four lanes hand their sums to the threads that add them up.
  __shared__ __align__(16) float parts[kSums][kScoringWarps * 8 + 4];
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    const float sum = across_lanes<4>(sums[i], Sum());
    if (threadIdx.x % 4 == 0) parts[i][threadIdx.x / 4] = sum;
  }
  __syncthreads();
  const auto total = [&](int index) {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < kScoringWarps * 8; i += 4) {
      const float4 more = as<float4>(&parts[index][i]);
      sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
    }
    return (sum.x + sum.y) + (sum.z + sum.w);
  };
  if (threadIdx.x >= kExperts * kTokens || first_token + token >= in.rows.count) return;
  const float mean = __fdividef(total(kExperts * kTokens + token), width);
  const float scale = in.norm != nullptr ? rsqrtf(mean + in.epsilon) : 1;
  const float logit = fmaf(total(threadIdx.x), scale, bias);
  if (expert < router.count) job.logits[first_token + token][expert] = logit;
  if (expert == router.count && job.share != nullptr) {
    job.shares[first_token + token] = sigmoid(logit);
  }
}

// A warp chooses for one token.
__global__ void __launch_bounds__(kWarp)
    choose_kernel(Stamp stamp, const __grid_constant__ Choice job) {
  const int token = blockIdx.x;
  const Logits logits(job, token);
  begin(stamp);
  with_at_least<kFewExperts, kMaxExperts>(job.logits.width, [&]<int kExperts>() {
    Chooser<kExperts> chooser(job, logits, true);
    chooser.fill(job.ids.width);
    chooser.write(&as<int>(job.ids[token]), job.weights[token]);
  });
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
  const float4 base =
      adds ? as<float4>(job.residual[token] + column) : float4{-0.0F, -0.0F, -0.0F, -0.0F};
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

void score_experts(Queue& queue, const Scoring& job) {
  const int rows = job.in.rows.count;
  const auto run = [&](auto kernel, int experts, int tokens) {
    const dim3 blocks(ceil_div(rows, tokens),
                      ceil_div(job.router.count + (job.share != nullptr), experts));
    launch(queue, "score", kernel, {blocks, kScoringWarps * kWarp}, job);
    queue.settles = true;
  };
  if (rows <= 4) return run(score_kernel<1, 1>, 1, 1);
  if (rows <= 128) return run(score_kernel<4, 4>, 4, 4);
  run(score_kernel<8, 8>, 8, 8);
}

void choose_experts(Queue& queue, const Choice& choice) {
  launch(queue, "choose", choose_kernel, {dim3(choice.logits.count), kWarp}, choice);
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
