#include "engine/site.h"

#include <algorithm>

#include "base/error.h"
#include "base/machine.h"

namespace quern {
namespace {

constexpr uint64_t kMebibyte = 1 << 20;

uint64_t less(uint64_t bytes, uint64_t taken) { return bytes - std::min(bytes, taken); }

/// A desktop goes on opening windows.
uint64_t less_headroom(uint64_t free, uint64_t most) { return free - std::min(free / 8, most); }

/// The program, a GPU's driver, the tokenizer, and what each thread has for reading and sampling.
uint64_t own_bytes(const models::Model& model, const LoadOptions& options, bool gpu) {
  const uint64_t threads = options.threads > 0 ? options.threads : machine().usable_cores;
  const uint64_t vocabulary = model.vocabulary();
  return (gpu ? 640 : 48) * kMebibyte + 512 * vocabulary +
         threads * (4 * kMebibyte + 16 * vocabulary);
}

}  // namespace

Site survey_site(const Backend& device, const models::Model& model, const LoadOptions& options,
                 int processes, const Reporter& reporter) {
  const std::optional<GpuMemory> gpu = device.gpu_memory();
  const uint64_t host = options.memory > 0
                            ? options.memory
                            : less_headroom(available_memory(), 4096 * kMebibyte) / processes;
  const uint64_t own = own_bytes(model, options, gpu.has_value());
  Site site = {.host = {less(host, own), options.memory > 0},
               .caches_experts = device.caches_experts(),
               .one_arithmetic = device.has_one_arithmetic(),
               .step_tokens = device.best_step_tokens(model.plan)};
  if (!gpu) {
    if (options.gpu_memory > 0) {
      reporter.note(fmt::format("--gpu-memory has no effect: the device is {}", device.name()));
    }
    return site;
  }
  require(options.memory == 0 || options.memory >= own,
          "the program needs {} of the host's memory to use a GPU; raise --memory",
          format_bytes(own));
  site.unified = gpu->unified;
  site.gpu = {less_headroom(gpu->free, 1024 * kMebibyte) / gpu->users};
  if (const uint64_t budget = less(options.gpu_memory, gpu->driver); options.gpu_memory > 0) {
    // A budget may reach into the headroom, but not beyond.
    site.gpu = {std::min(budget, less(gpu->free, 128 * kMebibyte)), budget < gpu->free};
  }
  if (site.unified && site.host.bytes < site.gpu->bytes) site.gpu = site.host;
  return site;
}

}  // namespace quern
