#pragma once

#include <array>
#include <vector>

#include "backends/cpu/products.h"
#include "plan/plan.h"
#include "plan/residency.h"

namespace quern::cpu {

/// One layer's experts, each packed alone as | gate | up | down | at a home of its own.
class LooseExperts {
 public:
  static constexpr int kMatrices = 3;
  enum class Reading : bool { Cached, Direct };

  /// `plan` must outlive this.
  LooseExperts(const Plan& plan, const Experts& op);
  LooseExperts(const LooseExperts&) = delete;
  LooseExperts& operator=(const LooseExperts&) = delete;

  ExpertLayer size() const { return {static_cast<int>(homes_.size()), offsets_[kMatrices]}; }
  /// Of a matrix within a home.
  int64_t offset(int matrix) const { return offsets_[matrix]; }
  std::byte*& home(int expert) { return homes_[expert]; }
  /// Only the experts that have been loaded may be multiplied.
  const GatedMatrices& matrices() const { return gated_; }

  /// What `load` needs.
  int64_t scratch_bytes() const;
  /// Reads one matrix of an expert and packs it into its home.
  void load(int expert, int matrix, Reading reading, const Memory& scratch) const;

 private:
  int64_t strips_at_once(int matrix) const;

  std::array<const Tensor*, kMatrices> tensors_;
  std::vector<std::byte*> homes_;
  std::array<int64_t, kMatrices + 1> offsets_{};
  std::array<Matrix, kMatrices> matrices_;
  std::array<std::vector<float>, kMatrices> biases_;
  std::array<std::vector<float>, kMatrices> scales_;
  GatedMatrices gated_;
};

}  // namespace quern::cpu
