#pragma once

#include <cstdint>
#include <span>

namespace quern::cuda {

/// Divides a layer's missing experts between the link and the CPU, so that the later of them ends
/// soonest. Both are timed all along: they slow each other down, and other programs share them.
class MissDivider {
 public:
  struct Miss {
    int expert;
    int slots;  ///< that name it
  };

  /// How many of the first `misses`, of so many bytes each, should cross the link.
  int for_link(std::span<const Miss> misses, int64_t bytes) const;
  /// Whether an expert that would raise its place's share of hits by `gain` repays its crossing.
  bool repays(float gain, int64_t bytes) const;

  // What each side took for its share of a layer's misses, which may be none.
  void learn_link(int64_t bytes, double seconds) { link_.learn(bytes, seconds); }
  void learn_cpu(std::span<const Miss> misses, int64_t bytes, double seconds);

 private:
  /// Seconds for some bytes: a line through the recent samples.
  class Line {
   public:
    double operator()(double bytes) const;
    void learn(double bytes, double seconds);

   private:
    // Both sides start out alike. Their first samples replace this.
    double bytes_ = 1e6;
    double seconds_ = 50e-6;
    double variance_ = 0;
    double covariance_ = 0;
    int samples_ = 0;
  };

  Line link_;
  Line cpu_;
};

}  // namespace quern::cuda
