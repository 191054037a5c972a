#pragma once

#include <cstdint>
#include <span>

namespace quern::cuda {

/// Divides a layer's missing experts between the link and the CPU, so that both end together. The
/// link's rate is measured once. The CPU's is measured all along, since other programs share it.
class MissDivider {
 public:
  struct Miss {
    int expert;
    int slots;  ///< that name it
  };

  explicit MissDivider(double link_bytes_per_second)
      : link_seconds_(1 / link_bytes_per_second), cpu_seconds_(link_seconds_) {}

  /// How many of the first `misses`, of so many bytes each, should cross the link.
  int for_link(std::span<const Miss> misses, int64_t bytes) const;
  /// Whether an expert that would raise its place's share of hits by `gain` repays its crossing.
  bool repays(float gain) const;
  /// Notes what the CPU took for its share, which may be none.
  void learn(std::span<const Miss> misses, int64_t bytes, double seconds);

 private:
  double link_seconds_;  ///< for each byte
  double cpu_seconds_;
};

}  // namespace quern::cuda
