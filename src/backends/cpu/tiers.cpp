#include "backends/cpu/tiers.h"

#include <array>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace quern::cpu {
namespace {

#ifdef __x86_64__
// The compiler's test also asks whether the operating system saves the registers.
bool has_avx2() {
  unsigned unused = 0;
  unsigned features = 0;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &unused, &unused, &features, &unused) && (features & bit_F16C);
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}
#endif

}  // namespace

std::span<const Tier> tiers() {
  static const std::array all = {
#ifdef __x86_64__
      Tier{"avx512", has_avx512(), &avx512::kKernels},
      Tier{"avx2", has_avx2(), &avx2::kKernels},
#endif
      Tier{"portable", true, &portable::kKernels},
  };
  return all;
}

}  // namespace quern::cpu
