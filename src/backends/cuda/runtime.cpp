#include "backends/cuda/runtime.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/error.h"
#include "base/numbers.h"
#include "base/report.h"

namespace quern::cuda {
namespace {

std::atomic<int> chosen_gpu = -1;

}  // namespace

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  fail("the GPU failed to {}: {} ({})", action, cudaGetErrorString(status),
       cudaGetErrorName(status));
}

void choose_gpu(int ordinal) { chosen_gpu = ordinal; }

void enter_gpu() {
  if (chosen_gpu >= 0) check(cudaSetDevice(chosen_gpu), "start");
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "open a stream");
  return Stream(stream);
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "make an event");
  return Event(event);
}

Pinned make_pinned(size_t bytes) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes), "pin " + format_bytes(bytes) + " of the host's memory");
  return Pinned(memory);
}

Graph capture(cudaStream_t stream, const std::function<void()>& enqueue) {
  cudaGraph_t recorded = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "start a graph");
  try {
    enqueue();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &recorded) == cudaSuccess) cudaGraphDestroy(recorded);
    throw;
  }
  check(cudaStreamEndCapture(stream, &recorded), "record a graph");
  const Owned<cudaGraph_t, cudaGraphDestroy> owner(recorded);
  cudaGraphExec_t ready = nullptr;
  check(cudaGraphInstantiate(&ready, recorded), "prepare a graph");
  Graph graph(ready);
  check(cudaGraphUpload(ready, stream), "load a graph");
  return graph;
}

uint64_t free_memory() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "report its memory");
  return free;
}

void Memory::reserve_bytes(void* owner, uint64_t bytes) {
  const auto known = std::ranges::find(pieces_, owner, &Piece::owner);
  if (known == pieces_.end()) {
    pieces_.push_back({owner, bytes});
  } else {
    known->bytes = std::max(known->bytes, bytes);
  }
}

void Memory::commit() {
  uint64_t needed = 0;
  for (const Piece& piece : pieces_) needed += piece.bytes;
  const uint64_t free = free_memory();
  const auto refuse = [&] {
    fail(
        "the model needs {} of GPU memory, and {} is free; lower the context with -c, use a "
        "smaller quantization, or use --device cpu",
        format_bytes(std::max(needed, free)), format_bytes(free));
  };
  if (needed > free) refuse();
  const auto allocate = [&](Piece& keeper, uint64_t bytes) {
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) refuse();
    check(status, "allocate memory");
    keeper.memory.reset(memory);
    check(cudaMemset(memory, 0, bytes), "clear memory");
    return static_cast<std::byte*>(memory);
  };
  // The driver would round each large piece up to 2 MiB, so those share one allocation.
  const auto shared_bytes = [](const Piece& piece) {
    return piece.bytes >= 1 << 20 ? round_up(piece.bytes, 4096) : 0;
  };
  uint64_t shared = 0;
  for (const Piece& piece : pieces_) shared += shared_bytes(piece);
  std::byte* next = nullptr;
  for (Piece& piece : pieces_) {
    if (piece.bytes == 0) continue;
    if (shared_bytes(piece) > 0 && next == nullptr) next = allocate(piece, shared);
    const std::byte* memory = shared_bytes(piece) > 0 ? next : allocate(piece, piece.bytes);
    next += shared_bytes(piece);
    std::memcpy(piece.owner, static_cast<const void*>(&memory), sizeof memory);
  }
  check(cudaDeviceSynchronize(), "clear memory");
}

}  // namespace quern::cuda
