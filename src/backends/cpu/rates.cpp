#include "backends/cpu/rates.h"

#include <algorithm>
#include <atomic>

#include "backends/cpu/memory.h"
#include "base/machine.h"
#include "base/stopwatch.h"

namespace quern::cpu {
namespace {

constexpr int kTries = 4;

/// `work` returns how much it did.
double best_rate(ThreadPool& pool, int tasks, const auto& work) {
  double best = 0;
  for (int i = 0; i < kTries; ++i) {
    std::atomic<int64_t> done = 0;
    const Stopwatch watch;
    pool.for_each(tasks, [&](int64_t task, int) { done += work(task); });
    best = std::max(best, static_cast<double>(done) / watch.seconds());
  }
  return best;
}

}  // namespace

Rates measure_rates(const ProbeKernels& probes, ThreadPool& pool) {
  // Far more than any cache holds, in shares that are not a power of two apart.
  const uint64_t total = std::min<uint64_t>(1000'000'000, machine().memory / 16);
  const size_t share = total / pool.size() / kLine * kLine;
  const Memory memory(total);
  const auto part = [&](int64_t task) { return std::span(memory.data() + task * share, share); };
  pool.for_each(pool.size(),
                [&](int64_t task, int) { std::ranges::fill(part(task), std::byte{1}); });

  Rates rates;
  for (const int streams : {2, 4, 8}) {
    const double rate = best_rate(pool, pool.size(), [&](int64_t task) {
      probes.read(part(task), streams);
      return share;
    });
    rates.bytes_per_second = std::max(rates.bytes_per_second, rate);
  }
  rates.macs_per_second =
      best_rate(pool, 16 * pool.size(), [&](int64_t) { return probes.multiply(); });
  return rates;
}

}  // namespace quern::cpu
