// A step's side of its talk with the host. The host makes no CUDA call to answer, so a whole step
// can be one graph.
#include "backends/cuda/expert_kernels.h"
#include "backends/cuda/kernels/device.cuh"

namespace quern::cuda {
namespace {

constexpr int kThreads = 512;

/// Returns the signal once it is for the open question.
template <typename Signal>
QUERN_DEVICE Signal await_host(const Mailbox& mailbox, const Signal& signal) {
  __shared__ Signal seen;
  if (threadIdx.x == 0) {
    const uint32_t question = __ldcg(mailbox.question);
    Signal now;
    do {
      now = *static_cast<const volatile Signal*>(&signal);
    } while (static_cast<uint32_t>(now) != question);
    seen = now;
    __threadfence_system();
  }
  __syncthreads();
  return seen;
}

template <typename T>
QUERN_DEVICE T* read_pointer(T* const& on_host) {
  return *static_cast<T* const volatile*>(&on_host);
}

__global__ void __launch_bounds__(kThreads)
    ask_kernel(Stamp stamp, const __grid_constant__ Mailbox mailbox, int layer, Rows in, Rows ids) {
  begin(stamp);
  const auto send = [](Rows rows, float* to) {
#pragma unroll 4
    for (int at = threadIdx.x; at < rows.count * rows.width; at += kThreads) {
      to[at] = rows[at / rows.width][at % rows.width];
    }
  };
  send(ids, reinterpret_cast<float*>(mailbox.ids));
  send(in, mailbox.in);
  __syncthreads();
  if (threadIdx.x != 0) return;
  mailbox.signals->layer = layer;
  mailbox.signals->tokens = in.count;
  const uint32_t question = ++*mailbox.question;
  __threadfence_system();
  *static_cast<volatile uint32_t*>(&mailbox.signals->asked) = question;
}

__global__ void __launch_bounds__(kThreads)
    fetch_kernel(Stamp stamp, const __grid_constant__ Mailbox mailbox, int experts, int64_t bytes,
                 const std::byte** homes) {
  constexpr int kAtOnce = 4;
  __shared__ Mailbox::Fetch fetches[kMaxExperts];
  begin(stamp);
  const int count = await_host(mailbox, mailbox.signals->ordered) >> 32;
  for (int i = threadIdx.x; i < count; i += kThreads) {
    fetches[i] = {read_pointer(mailbox.fetches[i].from), read_pointer(mailbox.fetches[i].to)};
  }
  const int own = blockIdx.x * kThreads + threadIdx.x;
  const int stride = gridDim.x * kThreads;
  if (const int expert = stride - 1 - own; expert < experts) {
    homes[expert] = read_pointer(mailbox.homes[expert]);
  }
  __syncthreads();

  const auto lines = static_cast<int>(bytes / sizeof(uint4));
  for (int i = 0; i < count; ++i) {
    const auto* from = reinterpret_cast<const uint4*>(fetches[i].from);
    auto* to = reinterpret_cast<uint4*>(fetches[i].to);
    for (int first = own; first < lines; first += kAtOnce * stride) {
      uint4 held[kAtOnce];
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        if (first + k * stride < lines) held[k] = __ldcs(from + first + k * stride);
      }
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        if (first + k * stride < lines) to[first + k * stride] = held[k];
      }
    }
  }
}

// A block for each slot.
__global__ void __launch_bounds__(kThreads)
    collect_kernel(Stamp stamp, const __grid_constant__ Mailbox mailbox,
                   const __grid_constant__ Mixing mixing, Wave wave) {
  begin(stamp);
  const int slot = blockIdx.x;
  const int slots = mixing.slots.ids.width;
  const int expert = expert_of(mixing.slots, slot / slots, slot % slots);
  if (expert < 0 || wave.has(expert)) return;
  float* to = mixing.results[mixing.places[slot]];
  const float* from = mailbox.results + int64_t{slot} * mixing.results.width;
  await_host(mailbox, mailbox.signals->answered);
  constexpr int kAtOnce = 4;
  for (int first = threadIdx.x; first < mixing.results.width; first += kAtOnce * kThreads) {
    float held[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      held[k] = __ldcv(from + min(first + k * kThreads, mixing.results.width - 1));
    }
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      if (first + k * kThreads < mixing.results.width) to[first + k * kThreads] = held[k];
    }
  }
}

}  // namespace

void ask_host(Queue& queue, const Mailbox& mailbox, int layer, Rows in, Rows ids) {
  launch(queue, "ask", ask_kernel, {dim3(1), kThreads}, mailbox, layer, in, ids);
}

void fetch_experts(Queue& queue, const Mailbox& mailbox, int experts, int64_t bytes,
                   const std::byte** homes) {
  // So many fill the link, and each one more would poll the host.
  static const int kBlocks = getenv("QB") ? atoi(getenv("QB")) : 16;  // TUNE
  launch(queue, "fetch", fetch_kernel, {dim3(kBlocks), kThreads}, mailbox, experts, bytes, homes);
}

void collect_results(Queue& queue, const Mailbox& mailbox, const Mixing& mixing, const Wave& wave) {
  launch(queue, "collect", collect_kernel, {dim3(mixing.slots.count()), kThreads}, mailbox, mixing,
         wave);
}

}  // namespace quern::cuda
