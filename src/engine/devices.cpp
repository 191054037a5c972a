#include "engine/devices.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "backends/cpu/cpu.h"
#ifdef QUERN_HAS_CUDA
#include "backends/cuda/cuda.h"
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
};

/// Best first.
constexpr auto kKinds = std::to_array<Kind>({
#ifdef QUERN_HAS_CUDA
    {"cuda", cuda::available_paths, cuda::make_backend, cuda::obstacle},
#endif
    {"cpu", cpu::available_tiers, cpu::make_backend},
    {"reference", [] { return std::vector<std::string>{""}; },
     [](std::string_view, int threads) { return reference::make_backend(threads); }},
});

std::string full_name(const Kind& kind, std::string_view variant) {
  return variant.empty() ? std::string(kind.name) : fmt::format("{}:{}", kind.name, variant);
}

}  // namespace

std::vector<std::string> device_names() {
  std::vector<std::string> names;
  for (const Kind& kind : kKinds) {
    for (const std::string& variant : kind.variants()) names.push_back(full_name(kind, variant));
  }
  return names;
}

std::unique_ptr<Backend> open_device(std::string_view name, int threads, const Reporter& reporter) {
  require(threads >= 0 && threads <= kMaxThreads, "cannot use {} threads; the limit is {}", threads,
          kMaxThreads);
  const std::string wanted = lower_case(name);
  for (const Kind& kind : kKinds) {
    // Waking a GPU's driver takes long, so kinds that are not asked for are left alone.
    if (wanted != "auto" && !wanted.starts_with(kind.name)) continue;
    if (const std::string obstacle = kind.obstacle(); !obstacle.empty()) {
      require(wanted == "auto", "device {} is not available: {}", quote(name), obstacle);
      reporter.note(fmt::format("{} is not used: {}", kind.name, obstacle));
    }
    for (const std::string& variant : kind.variants()) {
      if (wanted == "auto" || wanted == kind.name || wanted == full_name(kind, variant)) {
        return kind.open(variant, threads);
      }
    }
  }
  fail("device {} is not available in this build or on this machine; use auto, {}", quote(name),
       fmt::join(device_names(), ", "));
}

}  // namespace quern
