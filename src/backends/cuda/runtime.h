// The CUDA runtime, with every status checked and every resource owned.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <type_traits>
#include <vector>

namespace quern::cuda {

/// Throws "the GPU failed to `action`", with the cause.
void check(cudaError_t status, std::string_view action);

/// Nothing can be done about a failure to release, and the work's own calls report its cause.
template <typename Handle, auto kRelease>
struct Release {
  void operator()(Handle handle) const { kRelease(handle); }
};
template <typename Handle, auto kRelease>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release<Handle, kRelease>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;
/// Host memory that the device can reach.
using Pinned = Owned<void*, cudaFreeHost>;
/// The same, of memory that something else owns.
using Pinning = Owned<void*, cudaHostUnregister>;

/// Makes `enter_gpu` lead to this one. Until then, each thread stays with the GPU that it has.
void choose_gpu(int ordinal);
/// A thread calls this before it works with the GPU.
void enter_gpu();

Stream make_stream();
Event make_event(unsigned flags = cudaEventDefault);
Pinned make_pinned(size_t bytes);
/// Records, without running it, what `enqueue` puts into a stream.
Graph capture(cudaStream_t stream, const std::function<void()>& enqueue);

uint64_t free_memory();

/// Whatever hands out device memory, which may hold anything.
class Supply {
 public:
  template <typename T>
  void reserve(T*& owner, int64_t count) {
    reserve_bytes(static_cast<void*>(&owner), count * sizeof(T));
  }

 protected:
  ~Supply() = default;
  virtual void reserve_bytes(void* owner, uint64_t bytes) = 0;
};

/// Device memory, asked for piece by piece and taken at once, so that a shortage is known in full.
class Memory final : public Supply {
 public:
  /// Points each owner at zeros. If one owner has asked several times, the most counts.
  void commit();

 private:
  struct Piece {
    void* owner;
    uint64_t bytes;
    Owned<void*, cudaFree> memory;
  };

  void reserve_bytes(void* owner, uint64_t bytes) override;

  std::vector<Piece> pieces_;
};

struct Gpu {
  int processors = 0;
  bool overlaps = false;  ///< a kernel may start before the one that it depends on has ended
  bool wgmma = false;
  int shared_bytes = 99 << 10;  ///< the most that a block may have; no GPU of ours has less
};

/// Where kernels are launched. Each notes the device's clock when its inputs are ready.
struct Queue {
  struct Launch {
    int operation;
    std::string_view kernel;
  };
  static constexpr int kMostStamps = 1 << 15;

  Gpu gpu;
  cudaStream_t stream = nullptr;
  uint64_t* stamps = nullptr;  ///< on the device, in nanoseconds, one for each of `launches`
  std::vector<Launch> launches;
  int operation = 0;
  /// Kernels can share a processor only if they agree on how much of its cache is shared memory.
  int shared_percent = 70;
  /// Such a model's product before attention is so brief that attention must start alongside it.
  bool has_experts = false;
  /// The last experts took a general kernel. A layer's code then fits the instruction cache only if
  /// its other products share that.
  bool shares_code = false;
  bool half_full = false;  ///< the last kernel takes half of each processor
  bool settles = false;    ///< the next kernel must wait for its inputs before it admits another

  uint64_t* next_stamp(std::string_view kernel) {
    if (stamps == nullptr || launches.size() == kMostStamps) return nullptr;
    launches.push_back({operation, kernel});
    return stamps + launches.size() - 1;
  }
};

}  // namespace quern::cuda
