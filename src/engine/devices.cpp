#include "engine/devices.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "backends/cpu/cpu.h"
#ifdef QUERN_HAS_CUDA
#include "backends/cuda/cuda.h"
#endif
#ifdef QUERN_HAS_METAL
#include "backends/metal/metal.h"
#endif
#ifdef QUERN_HAS_OPENCL
#include "backends/opencl/opencl.h"
#endif
#include "backends/reference/reference.h"
#include "base/error.h"
#include "base/letters.h"
#include "base/thread_pool.h"

namespace quern {
namespace {

/// A back end. Its devices are named KIND:VARIANT, or KIND if the variant is empty.
struct Kind {
  std::string_view name;
  std::vector<std::string> (*variants)();  ///< that this machine has, best first
  std::unique_ptr<Backend> (*open)(std::string_view variant, int threads);
  /// Why hardware that is there cannot be used, if so.
  std::string (*obstacle)() = [] { return std::string(); };
  /// Why `auto` passes over a device that may still be asked for by name, if so.
  std::string (*objection)(std::string_view variant) = [](std::string_view) {
    return std::string();
  };
};

/// Best first. `auto` never gets beyond the CPU's own back end.
constexpr auto kKinds = std::to_array<Kind>({
#ifdef QUERN_HAS_CUDA
    {"cuda", cuda::available_paths, cuda::make_backend, cuda::obstacle},
#endif
#ifdef QUERN_HAS_METAL
    {"metal", metal::available_devices, metal::make_backend, metal::obstacle, metal::objection},
#endif
#ifdef QUERN_HAS_OPENCL
    {"opencl", opencl::gpus, opencl::make_backend, opencl::gpu_obstacle, opencl::objection},
#endif
    {"cpu", cpu::available_tiers, cpu::make_backend},
#ifdef QUERN_HAS_OPENCL
    {"opencl", opencl::other_devices, opencl::make_backend, opencl::obstacle},
#endif
    {"reference", [] { return std::vector<std::string>{""}; },
     [](std::string_view, int threads) { return reference::make_backend(threads); }},
});

std::string full_name(const Kind& kind, std::string_view variant) {
  return variant.empty() ? std::string(kind.name) : fmt::format("{}:{}", kind.name, variant);
}

std::unique_ptr<Backend> open_best(int threads, const Reporter& reporter) {
  for (const Kind& kind : kKinds) {
    const auto passes_over = [&](const std::string& reason) {
      if (!reason.empty()) reporter.note(fmt::format("{} is not used: {}", kind.name, reason));
      return !reason.empty();
    };
    if (passes_over(kind.obstacle())) continue;
    for (const std::string& variant : kind.variants()) {
      if (!passes_over(kind.objection(variant))) return kind.open(variant, threads);
    }
  }
  fail("there is no device");
}

}  // namespace

std::vector<std::string> device_names() {
  std::vector<std::string> names;
  for (const Kind& kind : kKinds) {
    for (const std::string& variant : kind.variants()) names.push_back(full_name(kind, variant));
  }
  return names;
}

void share_devices([[maybe_unused]] int process, [[maybe_unused]] int processes) {
#ifdef QUERN_HAS_CUDA
  cuda::take_turn(process, processes);
#endif
}

std::unique_ptr<Backend> open_device(std::string_view name, int threads, const Reporter& reporter) {
  require(threads >= 0 && threads <= kMaxThreads, "cannot use {} threads; the limit is {}", threads,
          kMaxThreads);
  const std::string wanted = lower_case(name);
  if (wanted == "auto") return open_best(threads, reporter);
  std::string obstacle;
  for (const Kind& kind : kKinds) {
    // Waking a GPU's driver takes long, so kinds that are not asked for are left alone.
    if (!wanted.starts_with(kind.name)) continue;
    for (const std::string& variant : kind.variants()) {
      if (wanted == kind.name || wanted == full_name(kind, variant))
        return kind.open(variant, threads);
    }
    if (obstacle.empty()) obstacle = kind.obstacle();
  }
  require(obstacle.empty(), "device {} is not available: {}", quote(name), obstacle);
  fail("device {} is not available in this build or on this machine; use auto, {}", quote(name),
       fmt::join(device_names(), ", "));
}

}  // namespace quern
