// What all kernels share: how they follow one another, and sums in a fixed order.
//
// From sm_90 on, a kernel starts once the one before it has called `admit_next`. Each kernel calls
// `await_inputs`, which waits for all before it, before it writes or reads its inputs. Until then
// it may read weights, the step's entries and what earlier steps wrote.
//
// Most kernels admit the next only after they have waited, and then everything older than they are
// can be read from the start as well. A generated token's `attention` or `merge`, `delta net`,
// `score` and lone products may admit it at once. What follows those can count only on what they
// could.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>

#include "backends/cuda/kernels.h"

#define QUERN_DEVICE __device__ __forceinline__

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define QUERN_WGMMA 1
#else
#define QUERN_WGMMA 0
#endif

namespace quern::cuda {

constexpr unsigned kAllLanes = 0xFFFFFFFF;

/// Every kernel's first argument: where it notes the time, if anywhere.
using Stamp = uint64_t*;

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
};

template <typename... Parameters>
void launch(Queue& queue, std::string_view name, void (*kernel)(Stamp, Parameters...), Grid grid,
            const std::type_identity_t<Parameters>&... arguments) {
  if (grid.blocks.x == 0) return;  // a pass with no output rows
  if (grid.shared_bytes >= 16 << 10) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               grid.shared_bytes),
          "give a kernel its shared memory");
  }
  cudaLaunchAttribute attributes[] = {{.id = cudaLaunchAttributePreferredSharedMemoryCarveout},
                                      {.id = cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.sharedMemCarveout = queue.shared_percent;
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      grid.blocks,  dim3(grid.threads), size_t(grid.shared_bytes),
      queue.stream, attributes,         queue.gpu.overlaps ? 2U : 1U};
  check(cudaLaunchKernelEx(&config, kernel, queue.next_stamp(name), arguments...),
        "launch a kernel");
  queue.half_full = queue.settles = false;
}

QUERN_DEVICE int lane_id() { return threadIdx.x % kWarp; }
QUERN_DEVICE int warp_id() { return threadIdx.x / kWarp; }

/// The same, but the compiler knows that all lanes agree.
QUERN_DEVICE int uniform_warp_id() { return __shfl_sync(kAllLanes, warp_id(), 0); }

QUERN_DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Where each moment counts, this is better done once the inputs have been asked for.
QUERN_DEVICE void note_time(Stamp stamp) {
  if (stamp != nullptr && (threadIdx.x | blockIdx.x | blockIdx.y | blockIdx.z) == 0) {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
    *stamp = now;
  }
}

QUERN_DEVICE void await_inputs(Stamp stamp) {
  await_inputs();
  note_time(stamp);
}

QUERN_DEVICE void admit_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// For kernels so short that the next should start at once.
QUERN_DEVICE void begin(Stamp stamp) {
  await_inputs(stamp);
  admit_next();
}

/// As `__syncthreads`, for warps that come to it from different branches.
QUERN_DEVICE void meet() { asm volatile("barrier.sync 1;" ::: "memory"); }

/// True in one lane of a warp, in a way that lets the compiler treat the lane's values as the
/// warp's.
QUERN_DEVICE bool is_elected() {
#if __CUDA_ARCH__ >= 900
  uint32_t elected;
  asm volatile("{ .reg .pred own; elect.sync _|own, -1; selp.u32 %0, 1, 0, own; }" : "=r"(elected));
  return elected != 0;
#else
  return lane_id() == 0;
#endif
}

/// Keeps the compiler from putting off the work on a value until its use.
template <typename T>
QUERN_DEVICE T* at_once(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

QUERN_DEVICE int at_once(int number) {
  asm volatile("" : "+r"(number));
  return number;
}

/// The same for ptxas, which would move the wait ahead of work that nothing needs before it. This
/// use has no effect, but ptxas cannot know that.
QUERN_DEVICE void insist_on(uint32_t bits) {
  asm volatile(
      "{ .reg .pred rare; setp.eq.u32 rare, %0, 0x7FC0DEAD; @rare nanosleep.u32 0; }" ::"r"(bits));
}

template <typename... Ts>
QUERN_DEVICE void insist_on(const Ts*... pointers) {
  insist_on((uint32_t(uintptr_t(pointers)) ^ ...));
}

/// A warp asks for memory to be brought into L2. Both arguments are multiples of 16.
QUERN_DEVICE void prefetch(const void* memory, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (bytes > 0 && is_elected()) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(memory), "r"(bytes));
  }
#else
  for (int at = 128 * lane_id(); at < bytes; at += 128 * kWarp) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(memory) + at));
  }
#endif
}

/// For what is read once: it leaves L2 first, and so spares the code and the activations.
QUERN_DEVICE uint64_t passing_through() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

/// The same, with a policy for L2.
QUERN_DEVICE void prefetch(const void* memory, int bytes, uint64_t policy) {
#if __CUDA_ARCH__ >= 900
  if (bytes > 0 && is_elected()) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(memory),
                 "r"(bytes), "l"(policy));
  }
#else
  prefetch(memory, bytes);
#endif
}

QUERN_DEVICE uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

template <typename T, typename Byte>
QUERN_DEVICE auto& as(Byte* address) {
  return *reinterpret_cast<std::conditional_t<std::is_const_v<Byte>, const T, T>*>(address);
}

/// Calls `body.operator()<count>()` with the first of `kLeast`, twice that and so on up to `kMost`
/// that reaches `wanted`.
template <int kLeast, int kMost, typename Body>
QUERN_DEVICE void with_at_least(int wanted, const Body& body) {
  if constexpr (kLeast < kMost) {
    if (wanted > kLeast) return with_at_least<std::min(2 * kLeast, kMost), kMost>(wanted, body);
  }
  body.template operator()<kLeast>();
}

QUERN_DEVICE uint32_t bits_of(half2 pair) { return as<uint32_t>(&pair); }
QUERN_DEVICE half2 halves_of(uint32_t bits) { return as<half2>(&bits); }

struct Sum {
  template <typename T>
  QUERN_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

/// Passes over a NaN.
struct Max {
  template <typename T>
  QUERN_DEVICE T operator()(T a, T b) const {
    return max(a, b);
  }
};

/// Over each run of `kLanes` lanes. All of them get the result.
template <int kLanes = kWarp, typename T, typename Join>
QUERN_DEVICE T across_lanes(T value, Join join) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = join(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <typename T, typename Join>
QUERN_DEVICE T across_block(T value, Join join) {
  __shared__ T of_warp[kWarp];
  value = across_lanes(value, join);
  if (lane_id() == 0) of_warp[warp_id()] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < blockDim.x / kWarp; ++warp) value = join(value, of_warp[warp]);
  __syncthreads();
  return value;
}

QUERN_DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

QUERN_DEVICE float silu(float x) { return x * sigmoid(x); }

QUERN_DEVICE float gelu(float x) {
  constexpr float kTwiceRootOf2OverPi = 1.5957691216F;
  return x * sigmoid(kTwiceRootOf2OverPi * (x + 0.044715F * x * x * x));
}

QUERN_DEVICE float activated(Activation activation, float gate, float up) {
  if (activation == Activation::Silu) return silu(gate) * up;
  if (activation == Activation::GeluTanh) return gelu(gate) * up;
  // Comparisons, which keep a NaN.
  constexpr float kLimit = kClampedSiluLimit;
  gate = gate > kLimit ? kLimit : gate;
  up = fabsf(up) > kLimit ? copysignf(kLimit, up) : up;
  return gate * sigmoid(kClampedSiluSlope * gate) * (up + 1);
}

/// For a soft cap, `right` is the cap.
QUERN_DEVICE float evaluate(Pointwise::Function function, float left, float right) {
  switch (function) {
    case Pointwise::Function::Add: return left + right;
    case Pointwise::Function::Multiply: return left * right;
    case Pointwise::Function::Divide: return left / right;
    case Pointwise::Function::Silu: return silu(left);
    case Pointwise::Function::GeluTanh: return gelu(left);
    case Pointwise::Function::Sigmoid: return sigmoid(left);
    case Pointwise::Function::SoftCap: return tanhf(left / right);
    case Pointwise::Function::TimesSilu: return left * silu(right);
    case Pointwise::Function::TimesGeluTanh: return left * gelu(right);
    case Pointwise::Function::TimesSigmoid: return left * sigmoid(right);
    default: return left;
  }
}

/// Orders floats as numbers do. No number maps to 0 or 1.
QUERN_DEVICE uint32_t order_of(float number) {
  const uint32_t bits = __float_as_uint(number + 0.0F);
  return bits >> 31 ? ~bits : bits | 0x80000000U;
}

QUERN_DEVICE float number_of(uint32_t order) {
  return __uint_as_float(order >> 31 ? order & 0x7FFFFFFFU : ~order);
}

/// Orders by `order`, and then by the lower id.
QUERN_DEVICE uint64_t rank_of(uint32_t order, int id) {
  return uint64_t{order} << 32 | static_cast<uint32_t>(~id);
}

QUERN_DEVICE Token resolved(const StepView& step, Token token) {
  return token > sampled_token(0) ? token : step.sampled[sampled_token(0) - token];
}

/// -1 for no expert.
QUERN_DEVICE int expert_of(const Slots& slots, int token, int index) {
  const int id = __float_as_int(__ldcg(&slots.ids[token][index]));
  return id >= 0 && id < slots.experts ? id : -1;
}

}  // namespace quern::cuda
