// The limits that benchmarks are held against.
#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/dot.h"

namespace quern::cpu::QUERN_TIER {
namespace {

QUERN_KERNEL uint32_t read(std::span<const std::byte> bytes, int streams) {
  const size_t run = bytes.size() / streams / kLine * kLine;
  Words sum{};
  for (size_t at = 0; at < run; at += kLine) {
    for (int stream = 0; stream < streams; ++stream) {
      const std::byte* line = &bytes[stream * run + at];
      __builtin_prefetch(line + 16 * kLine);
      sum ^= load<Words>(line);
    }
  }
  return sum_of(sum);
}

QUERN_KERNEL int64_t multiply() {
  constexpr int kRounds = 1 << 19;
  constexpr int kChains = 12;
  Ints sums[kChains];
  for (int i = 0; i < kChains; ++i) sums[i] = lane_numbers() + i;
  const Ints codes = lane_numbers() * 0x01020304;
  for (int round = 0; round < kRounds; ++round) {
    QUERN_UNROLL
    for (Ints& sum : sums) {
#ifdef __AVX512VNNI__
      sum = add_byte_products(sum, codes, codes);
#else
      sum = byte_products(codes, sum);
#endif
      pin(sum);
    }
  }
  [[maybe_unused]] volatile int32_t kept = 0;
  for (const Ints& sum : sums) kept = sum[0];
  return int64_t{kRounds} * kChains * sizeof(Ints);
}

}  // namespace

constexpr ProbeKernels kProbes = {read, multiply};

}  // namespace quern::cpu::QUERN_TIER
