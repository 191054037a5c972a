#include "backends/portable/portable.h"

#include <algorithm>
#include <functional>

#include "backends/portable/kernels/jobs.h"
#include "backends/portable/program.h"
#include "backends/portable/sources.h"
#include "base/error.h"
#include "base/stopwatch.h"

namespace quern::portable {
namespace {

/// The best rate of what `launch` queues, which returns the amount of its work. Launches come in
/// ever longer runs, until waiting for one costs nothing beside it.
double best_rate(Queue& queue, const std::function<double()>& launch) {
  double best = 0;
  for (int launches = 1, long_runs = 0; long_runs < 3;) {
    const Stopwatch watch;
    double amount = 0;
    for (int i = 0; i < launches; ++i) amount += launch();
    queue.commit(0);
    queue.wait(0);
    const double seconds = watch.seconds();
    best = std::max(best, amount / seconds);
    if (seconds < 0.03) launches *= 2;
    if (seconds >= 0.03) ++long_runs;
  }
  return best;
}

class PortableBackend final : public Backend {
 public:
  PortableBackend(std::unique_ptr<Device> device, int threads, Grouping grouping)
      : device_(std::move(device)), libraries_(*device_), packers_(threads), grouping_(grouping) {}

  std::string name() const override { return device_->name(); }
  std::string description() const override { return device_->description(); }

  std::optional<GpuMemory> gpu_memory() const override {
    const Limits limits = device_->limits();
    return GpuMemory{.free = limits.memory, .unified = !limits.own_memory};
  }

  bool has_one_arithmetic() const override { return false; }

  // Each expert needs tiles of its own. A small GPU is full sooner, and has less room for them.
  int best_step_tokens(const Plan&) const override {
    return device_->limits().processors >= 64 ? 2048 : 512;
  }

  Rates measure_rates() override {
    const Limits limits = device_->limits();
    const int threads = largest_group();
    Dispatcher dispatcher(libraries_, limits, threads);
    const ProgramText probes = probes_program(threads, limits.integer_dots);
    const NamedKernel& read = dispatcher.kernel(probes, "read_memory");
    const NamedKernel& multiply = dispatcher.kernel(probes, "multiply_registers");

    constexpr ProbeJob kReading = {4};
    const int64_t group_bytes = int64_t{64} * kReading.rounds * threads;
    const int groups = std::min<int64_t>({int64_t{1} << 30, limits.buffer_bytes,
                                          static_cast<int64_t>(limits.memory / 4)}) /
                       group_bytes;
    Memory memory(*device_);
    const Region& far = memory.reserve(groups * group_bytes, "");
    memory.commit();
    // Pages that were never written may all be one page.
    const std::vector<std::byte> ones(64 * group_bytes, std::byte{1});
    for (int64_t done = 0; done < far.bytes; done += std::ssize(ones)) {
      device_->upload(std::span(ones).first(std::min<int64_t>(std::ssize(ones), far.bytes - done)),
                      *far.buffer, done);
    }

    const std::unique_ptr<Queue> queue = device_->make_queue(false);
    dispatcher.aim(*queue);
    const auto stream = [&] {
      dispatcher.launch(read, {groups}, kReading, far, memory.unused());
      return static_cast<double>(far.bytes);
    };
    const auto compute = [&] {
      constexpr ProbeJob kMultiplying = {256};
      const Grid grid = {32 * limits.processors};
      dispatcher.launch(multiply, grid, kMultiplying, memory.unused());
      return 64.0 * kMultiplying.rounds * grid.x * threads * (limits.integer_dots ? 4 : 1);
    };
    return {best_rate(*queue, stream), best_rate(*queue, compute)};
  }

  std::unique_ptr<Program> compile(const Plan& plan, const Capacity& capacity,
                                   const Reporter& reporter) override {
    const Host host = {*device_, libraries_, packers_, grouping_};
    for (int threads = largest_group(); threads >= kFewestThreads; threads /= 2) {
      if (auto program = compile_program(plan, capacity, host, threads, reporter)) return program;
    }
    fail("{} ({}) cannot run the kernels in work-groups of {}; use --device cpu", name(),
         description(), kFewestThreads);
  }

 private:
  int largest_group() const {
    const Limits limits = device_->limits();
    for (int threads = kMostThreads; threads >= kFewestThreads; threads /= 2) {
      if (threads <= limits.group_threads && local_bytes_needed(threads) <= limits.local_bytes)
        return threads;
    }
    fail(
        "{} ({}) has work-groups of {} with {} of local memory, and Quern needs {} with {}; use "
        "--device cpu",
        name(), description(), limits.group_threads, format_bytes(limits.local_bytes),
        kFewestThreads, format_bytes(local_bytes_needed(kFewestThreads)));
  }

  std::unique_ptr<Device> device_;
  Libraries libraries_;
  ThreadPool packers_;
  Grouping grouping_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(std::unique_ptr<Device> device, int threads,
                                      Grouping grouping) {
  return std::make_unique<PortableBackend>(std::move(device), threads, grouping);
}

}  // namespace quern::portable
