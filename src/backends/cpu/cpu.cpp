#include "backends/cpu/cpu.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "backends/cpu/program.h"
#include "backends/cpu/rates.h"
#include "backends/cpu/tiers.h"
#include "base/error.h"
#include "base/machine.h"

namespace quern::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Tier& tier, int threads) : tier_(tier), pool_(threads) {}

  std::string name() const override { return fmt::format("cpu:{}", tier_.name); }

  std::string description() const override {
    return fmt::format("{}, {} thread{}{}{}", machine().processor, pool_.size(),
                       pool_.size() == 1 ? "" : "s", tier_.remark.empty() ? "" : ", ",
                       tier_.remark);
  }

  bool caches_experts() const override { return true; }

  int best_step_tokens(const Plan&) const override { return 512; }

  Rates measure_rates() override { return cpu::measure_rates(tier_.kernels->probes, pool_); }

  std::unique_ptr<Program> compile(const Plan& plan, const Capacity& capacity,
                                   const Reporter& reporter) override {
    return compile_program(plan, capacity, *tier_.kernels, pool_, reporter);
  }

 private:
  const Tier& tier_;
  ThreadPool pool_;
};

}  // namespace

std::vector<std::string> available_tiers() {
  std::vector<std::string> names;
  for (const Tier& tier : tiers()) {
    if (tier.available) names.emplace_back(tier.name);
  }
  return names;
}

std::string product_kernel(const Backend& device, Format format) {
  for (const Tier& tier : tiers()) {
    if (device.name() == fmt::format("cpu:{}", tier.name)) {
      if (tier.name == "sme2" && !suits_sme(format)) return "i8mm";
      return is_float(format) ? tier.float_kernel : tier.quantized_kernel;
    }
  }
  return device.name();
}

std::unique_ptr<Backend> make_backend(std::string_view tier, int threads) {
  for (const Tier& candidate : tiers()) {
    if (candidate.available && (tier.empty() || tier == candidate.name)) {
      return std::make_unique<CpuBackend>(candidate, threads);
    }
  }
  fail("this processor cannot run the kernels {}; it has cpu:{}", quote(tier),
       fmt::join(available_tiers(), ", cpu:"));
}

}  // namespace quern::cpu
