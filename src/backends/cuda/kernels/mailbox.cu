// A step's side of its talk with the host. The host makes no CUDA call to answer, so a whole step
// can be one graph.
#include "backends/cuda/expert_kernels.h"
#include "backends/cuda/kernels/device.cuh"

namespace quern::cuda {
namespace {

constexpr int kThreads = 512;

/// Returns the signal once its lower half is the open question.
QUERN_DEVICE uint64_t await_host(const Mailbox& mailbox, const uint64_t& signal) {
  __shared__ uint64_t seen;
  if (threadIdx.x == 0) {
    const uint32_t question = __ldcg(mailbox.question);
    uint64_t now;
    do {
      asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(now) : "l"(&signal) : "memory");
    } while (static_cast<uint32_t>(now) != question);
    seen = now;
  }
  __syncthreads();
  return seen;
}

QUERN_DEVICE uint32_t clock_time() {
  uint32_t nanoseconds;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(nanoseconds)::"memory");
  return nanoseconds;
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
  __shared__ Mailbox::Fetch fetches[kMaxExperts];
  begin(stamp);
  const int count = await_host(mailbox, mailbox.signals->ordered) >> 32;
  const uint32_t start = clock_time();
  for (int i = threadIdx.x; i < count; i += kThreads) {
    fetches[i] = {read_pointer(mailbox.fetches[i].from), read_pointer(mailbox.fetches[i].to)};
  }
  const int own = blockIdx.x * kThreads + threadIdx.x;
  const int stride = gridDim.x * kThreads;
  if (const int expert = stride - 1 - own; expert < experts) {
    homes[expert] = read_pointer(mailbox.homes[expert]);
  }
  __syncthreads();

  for (int i = 0; i < count; ++i) {
    for (int64_t at = sizeof(uint4) * own; at < bytes; at += sizeof(uint4) * stride) {
      as<uint4>(fetches[i].to + at) = __ldcs(&as<uint4>(fetches[i].from + at));
    }
  }
  if (own == 0) mailbox.signals->nanoseconds = clock_time() - start;
}

// A thread mixes one column of one token, eight slots at a time so that their reads overlap.
__global__ void __launch_bounds__(kThreads)
    mix_kernel(Stamp stamp, const __grid_constant__ Mailbox mailbox,
               const __grid_constant__ Mixing job, Wave wave) {
  constexpr int kAtOnce = 8;
  begin(stamp);
  const int token = blockIdx.x;
  const int slots = job.weights.width;
  const int column = min(blockIdx.y * kThreads + threadIdx.x, job.out.width - 1);
  const bool adds = job.residual.data != nullptr;
  const float base = adds ? job.residual[token][column] : -0.0F;
  float sum = 0;
  bool answered = false;
  for (int first = 0; first < slots; first += kAtOnce) {
    const float* rows[kAtOnce];
    float weights[kAtOnce];
    bool on_host = false;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int own = min(first + i, slots - 1);
      const int64_t slot = token * slots + own;
      const int expert = first + i < slots ? expert_of(job.slots, token, own) : -1;
      const bool here = wave.has(expert);
      on_host |= expert >= 0 && !here;
      rows[i] = expert < 0 ? nullptr
                : here     ? job.results[job.places[slot]]
                           : mailbox.results + slot * job.out.width;
      weights[i] = job.weights[token][own];
    }
    if (on_host && !answered) await_host(mailbox, mailbox.signals->answered);
    answered |= on_host;
    float results[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      results[i] = rows[i] != nullptr ? __ldcv(rows[i] + column) : 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      sum = rows[i] != nullptr ? fmaf(weights[i], results[i], sum) : sum;
  }
  if (column == blockIdx.y * kThreads + threadIdx.x)
    job.out[token][column] = fmaf(job.scale, sum, base);
}

}  // namespace

void ask_host(Queue& queue, const Mailbox& mailbox, int layer, Rows in, Rows ids) {
  launch(queue, "ask", ask_kernel, {dim3(1), kThreads}, mailbox, layer, in, ids);
}

void fetch_experts(Queue& queue, const Mailbox& mailbox, int experts, int64_t bytes,
                   const std::byte** homes) {
  // So many fill the link. More would only queue, ahead of the CPU's own reads.
  constexpr int kBlocks = 12;
  static_assert(kBlocks * kThreads >= kMaxExperts);
  launch(queue, "fetch", fetch_kernel, {dim3(kBlocks), kThreads}, mailbox, experts, bytes, homes);
}

void mix_with_host(Queue& queue, const Mailbox& mailbox, const Mixing& mixing, const Wave& wave) {
  const dim3 blocks(mixing.out.count, ceil_div(mixing.out.width, kThreads));
  launch(queue, "mix", mix_kernel, {blocks, kThreads}, mailbox, mixing, wave);
}

}  // namespace quern::cuda
