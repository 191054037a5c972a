// The CPU's activation functions and its rounding to bytes, bit for bit. Their definitions are in
// backends/cpu/kernels: lanes.h, rows.cpp and rounding.h.
#include "backends/cuda/expert_kernels.h"
#include "backends/cuda/kernels/device.cuh"

namespace quern::cuda {
namespace {

constexpr int kWarps = 4;
constexpr float kRounder = 0x1.8p23F;

QUERN_DEVICE float exact_exp(float x) {
  const float shifted = fmaf(x, 1.44269504F, kRounder);
  const float halvings = kRounder - shifted;
  const float rest = fmaf(halvings, 0x1.7f7d1cp-20F, fmaf(halvings, 0x1.62e4p-1F, x));
  constexpr float kTerms[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F};
  float series = 1.0F / 5040;
#pragma unroll
  for (const float term : kTerms) series = fmaf(series, rest, term);
  const float result = series * __uint_as_float((__float_as_uint(shifted) + 127) << 23);
  return x < -87 ? 0 : x > 88 ? INFINITY : result;
}

QUERN_DEVICE float exactly_activated(Activation activation, float gate, float up) {
  float exponent = -gate;
  if (activation == Activation::GeluTanh) {
    exponent = -1.59576912F * gate * (1 + 0.044715F * gate * gate);
  } else if (activation == Activation::ClampedSilu) {
    constexpr float kLimit = kClampedSiluLimit;
    gate = gate > kLimit ? kLimit : gate;
    up = (fabsf(up) > kLimit ? copysignf(kLimit, up) : up) + 1;
    exponent = -kClampedSiluSlope * gate;
  }
  return gate / (1 + exact_exp(exponent)) * up;
}

// A warp has 256 columns of one slot, and each four lanes 32 of them.
__global__ void __launch_bounds__(kWarps* kWarp)
    round_kernel(Stamp stamp, const __grid_constant__ Rounding job) {
  begin(stamp);
  const Rounded& out = job.out;
  const int slots = job.slots.ids.width;
  const int token = blockIdx.x / slots;
  const bool gated = job.up.data != nullptr;
  const int place = job.places[blockIdx.x];
  if (place < 0 || (gated && !job.wave.has(expert_of(job.slots, token, blockIdx.x % slots))))
    return;

  const int t = lane_id() % 4;
  const int unit = (blockIdx.y * kWarps + warp_id()) * (kChunk / kUnit) + lane_id() / 4;
  const auto column_of = [&](int i) { return unit * kUnit + i / 4 * 16 + 4 * t + i % 4; };
  float values[8];
  int largest_bits = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int column = min(column_of(i), out.columns - 1);
    values[i] = job.in[gated ? place : token][column];
    if (gated) values[i] = exactly_activated(job.activation, values[i], job.up[place][column]);
    largest_bits = max(largest_bits, __float_as_int(values[i]) & INT32_MAX);
  }
  if (out.block == 1) {
    float* row = reinterpret_cast<float*>(out.codes) + int64_t{place} * out.columns;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (column_of(i) < out.columns) row[column_of(i)] = values[i];
    }
    return;
  }

  const float largest = __int_as_float(out.block == kUnit ? across_lanes<4>(largest_bits, Max())
                                                          : across_lanes(largest_bits, Max()));
  if (unit * kUnit >= out.columns) return;
  uint32_t codes[2] = {};
  if (largest >= 0x1p-120F && largest < INFINITY) {
    const float inverse = 127 / largest;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      codes[i / 4] |= (__float_as_uint(values[i] * inverse + kRounder) & 255) << i % 4 * 8;
    }
  }
  const int64_t column = int64_t{place / kOctet} * out.columns + unit * kUnit;
  const int own = place % kOctet;
  as<uint2>(out.codes + column * kOctet + 8 * (4 * own + t)) = {codes[0], codes[1]};
  if (t == 0 && unit * kUnit % out.block == 0) {
    out.scales[column / out.block * kOctet + own] = largest / 127;
  }
}

}  // namespace

void round_activations(Queue& queue, const Rounding& job) {
  const dim3 blocks(job.slots.count(), ceil_div(job.out.columns, kWarps * kChunk));
  launch(queue, job.up.data != nullptr ? "activate" : "round", round_kernel,
         {blocks, kWarps * kWarp}, job);
}

}  // namespace quern::cuda
