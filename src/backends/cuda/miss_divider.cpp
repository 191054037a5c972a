#include "backends/cuda/miss_divider.h"

#include <algorithm>

namespace quern::cuda {
namespace {

/// What a crossing costs beyond its own time: the GPU's products come after it, and it slows the
/// CPU.
constexpr double kHandicapSeconds = 45e-6;

/// In passes through an expert's bytes. The first few tokens hide behind the wait for memory.
double effort_of(const MissDivider::Miss& miss) { return std::max(1.0, (miss.slots + 2) / 5.0); }

double effort_of(std::span<const MissDivider::Miss> misses) {
  double effort = 0;
  for (const MissDivider::Miss& miss : misses) effort += effort_of(miss);
  return effort;
}

}  // namespace

// Where the samples are all of one size, the line goes through the origin.
double MissDivider::Line::operator()(double bytes) const {
  constexpr double kPrior = 0.01;
  const double rate = seconds_ / bytes_;
  const double slope =
      (covariance_ + kPrior * bytes_ * seconds_) / (variance_ + kPrior * bytes_ * bytes_);
  return bytes > 0 ? seconds_ + std::clamp(slope, rate / 2, rate) * (bytes - bytes_) : 0;
}

void MissDivider::Line::learn(double bytes, double seconds) {
  constexpr int kMemory = 128;
  if (bytes == 0) {
    // So that a side that is left idle gets another try in time.
    constexpr double kFastest = 500e9;
    if (seconds_ > bytes_ / kFastest) seconds_ *= 1 - 0.05 / kMemory;
    return;
  }
  seconds = std::min(seconds, 2 * (*this)(bytes));  // one stall says little
  samples_ = std::min(samples_ + 1, kMemory);
  const double weight = 1.0 / samples_;
  const double across = bytes - bytes_;
  const double up = seconds - seconds_;
  bytes_ += weight * across;
  seconds_ += weight * up;
  variance_ = (1 - weight) * (variance_ + weight * across * across);
  covariance_ = (1 - weight) * (covariance_ + weight * across * up);
}

int MissDivider::for_link(std::span<const Miss> misses, int64_t bytes) const {
  const auto size = static_cast<double>(bytes);
  double effort = effort_of(misses);
  int count = 0;
  while (count < misses.size() &&
         link_((count + 1) * size) + kHandicapSeconds < cpu_(effort * size)) {
    effort -= effort_of(misses[count++]);
  }
  return count;
}

bool MissDivider::repays(float gain, int64_t bytes) const {
  constexpr int kSteps = 16;  // for which a gain can be trusted
  return gain * kSteps * cpu_(bytes) > link_(bytes);
}

void MissDivider::learn_cpu(std::span<const Miss> misses, int64_t bytes, double seconds) {
  cpu_.learn(effort_of(misses) * bytes, seconds);
}

}  // namespace quern::cuda
