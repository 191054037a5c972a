#include "backends/cuda/cuda.h"

#include <algorithm>

#include "backends/cuda/expert_host.h"
#include "backends/cuda/program.h"
#include "base/error.h"

namespace quern::cuda {
namespace {

struct Survey {
  std::vector<std::string> paths;
  std::string obstacle;
  cudaDeviceProp device{};
  int users = 1;
};

struct Turn {
  int process = 0;
  int processes = 1;
} own_turn;

Survey look_for_gpu() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return {};
  Survey found;
  int gpus = 0;
  cudaError_t status = cudaGetDeviceCount(&gpus);
  if (status == cudaSuccess) {
    const int ordinal = own_turn.process % gpus;
    found.users = ceil_div(own_turn.processes - ordinal, gpus);
    if (own_turn.processes > 1) choose_gpu(ordinal);
    status = cudaGetDeviceProperties(&found.device, ordinal);
  }
  const cudaDeviceProp& device = found.device;
  if (status == cudaErrorNoDevice || status == cudaErrorStubLibrary) return {};
  if (status == cudaErrorInsufficientDriver) {
    found.obstacle = fmt::format("the NVIDIA driver is for CUDA {}, and this build needs {}",
                                 driver / 1000, CUDART_VERSION / 1000);
  } else if (status != cudaSuccess) {
    found.obstacle = fmt::format("CUDA cannot start: {}", cudaGetErrorString(status));
  } else if (device.major < 8) {
    found.obstacle = fmt::format("the {} has compute capability {}.{}, and Quern needs 8.0",
                                 std::string_view(device.name), device.major, device.minor);
  } else {
    if (device.major == 9) found.paths.emplace_back("wgmma");
    found.paths.emplace_back("mma");
  }
  return found;
}

const Survey& survey() {
  static const Survey once = look_for_gpu();
  return once;
}

/// The best of many runs of what `enqueue` queues, which returns the amount of its work. They go on
/// for a while, since memory is slower just after a large model has been freed.
double best_rate(Queue& queue, const std::function<double()>& enqueue) {
  constexpr float kMilliseconds = 300;
  const Event start = make_event();
  const Event end = make_event();
  double best = 0;
  for (float left = kMilliseconds; left > 0;) {
    check(cudaEventRecord(start.get(), queue.stream), "time itself");
    const double amount = enqueue();
    check(cudaEventRecord(end.get(), queue.stream), "time itself");
    check(cudaEventSynchronize(end.get()), "time itself");
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "time itself");
    best = std::max(best, amount / milliseconds * 1e3);
    left -= milliseconds;
  }
  return best;
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(std::string path, int threads)
      : path_(std::move(path)),
        gpu_{device_.multiProcessorCount, device_.major >= 9, path_ == "wgmma",
             static_cast<int>(device_.sharedMemPerBlockOptin)},
        loaders_(threads) {}

  std::string name() const override { return "cuda:" + path_; }

  std::string description() const override {
    return fmt::format("{}, {}", std::string_view(device_.name),
                       format_bytes(device_.totalGlobalMem));
  }

  // The driver's part is mostly a stack for each thread that the GPU can hold.
  std::optional<GpuMemory> gpu_memory() const override {
    enter_gpu();
    return GpuMemory{.free = free_memory(),
                     .driver = (uint64_t{192} << 20) + gpu_.processors * (uint64_t{7} << 19),
                     .unified = device_.integrated != 0,
                     .users = survey().users};
  }

  bool caches_experts() const override {
    return device_.integrated == 0 && ExpertHost::is_possible();
  }

  bool has_one_arithmetic() const override { return false; }

  // Each expert needs tiles of its own. A small GPU is full sooner, and has less room for them.
  int best_step_tokens(const Plan&) const override { return gpu_.processors >= 100 ? 4096 : 1024; }

  Rates measure_rates() override {
    enter_gpu();
    const auto bytes = static_cast<int64_t>(std::min<uint64_t>(4ULL << 30, free_memory() / 2));
    Memory memory;
    std::byte* zeros = nullptr;
    memory.reserve(zeros, bytes);
    memory.commit();
    const Stream stream = make_stream();
    Queue queue = {gpu_, stream.get()};
    return {best_rate(queue, [&] { return read_memory(queue, zeros, bytes); }),
            best_rate(queue, [&] { return exercise_tensor_cores(queue, zeros); })};
  }

  std::unique_ptr<Program> compile(const Plan& plan, const Capacity& capacity,
                                   const Reporter& reporter) override {
    return compile_program(plan, capacity, gpu_, loaders_, reporter);
  }

 private:
  const cudaDeviceProp& device_ = survey().device;
  std::string path_;
  Gpu gpu_;
  Loaders loaders_;
};

}  // namespace

void take_turn(int process, int processes) { own_turn = {process, processes}; }

std::vector<std::string> available_paths() { return survey().paths; }

std::string obstacle() { return survey().obstacle; }

std::unique_ptr<Backend> make_backend(std::string_view path, int threads) {
  for (const std::string& candidate : survey().paths) {
    if (path.empty() || path == candidate) return std::make_unique<CudaBackend>(candidate, threads);
  }
  fail("there is no GPU here that can run the kernels {}", quote(path));
}

}  // namespace quern::cuda
