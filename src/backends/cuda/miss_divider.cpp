#include "backends/cuda/miss_divider.h"

#include <algorithm>
#include <cstdlib>

namespace quern::cuda {
namespace {

/// The GPU's products come after the crossing, while the CPU may still work.
const double kProductSeconds = getenv("QP") ? atof(getenv("QP")) * 1e-6 : 20e-6;  // TUNE

/// In passes through an expert's bytes. The first few tokens hide behind the wait for memory.
double effort_of(const MissDivider::Miss& miss) { return std::max(1.0, (miss.slots + 2) / 5.0); }

double effort_of(std::span<const MissDivider::Miss> misses) {
  double effort = 0;
  for (const MissDivider::Miss& miss : misses) effort += effort_of(miss);
  return effort;
}

}  // namespace

int MissDivider::for_link(std::span<const Miss> misses, int64_t bytes) const {
  double on_link = kProductSeconds;
  double on_cpu = effort_of(misses) * bytes * cpu_seconds_;
  int count = 0;
  for (; count < misses.size() && on_link + bytes * link_seconds_ < on_cpu; ++count) {
    on_link += bytes * link_seconds_;
    on_cpu -= effort_of(misses[count]) * bytes * cpu_seconds_;
  }
  return count;
}

bool MissDivider::repays(float gain) const {
  constexpr int kSteps = 16;  // for which a gain can be trusted
  return gain * kSteps * cpu_seconds_ > link_seconds_;
}

void MissDivider::learn(std::span<const Miss> misses, int64_t bytes, double seconds) {
  // One stall says little, and a CPU that is left idle gets another try in time.
  const double sample = misses.empty()
                            ? 0.95 * cpu_seconds_
                            : std::min(seconds / (effort_of(misses) * bytes), 2 * cpu_seconds_);
  cpu_seconds_ += (sample - cpu_seconds_) / 32;
}

}  // namespace quern::cuda
