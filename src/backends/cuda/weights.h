#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "backends/cuda/kernels.h"
#include "base/report.h"
#include "base/thread_pool.h"
#include "plan/plan.h"

namespace quern::cuda {

/// Threads that each read, pack and copy one piece of a matrix after another, so that all three
/// are under way at any time. They keep their buffers from one model to the next.
struct Loaders {
  struct Buffers {
    std::vector<std::byte> stored;
    Pinned packed;
    size_t packed_bytes = 0;
  };

  explicit Loaders(int threads) : pool(threads), buffers(pool.size()) {}

  ThreadPool pool;
  std::vector<Buffers> buffers;
};

/// The matrices of a feed-forward block, with their adjustments and nowhere to write to yet. If
/// `gate` is gated it holds both, and there is no `up`.
struct GatedTargets {
  Target gate;
  std::optional<Target> up;
  Target down;
};

/// A plan's weights on the device, each in the forms that its uses need.
class Weights {
 public:
  /// Of cached experts, it has only the adjustments.
  Weights(const Plan& plan, bool cached_experts, Memory& memory);
  /// Once the memory is committed.
  void load(Loaders& loaders, const Reporter& reporter) const;

  const Matrix& matrix(WeightId id) const { return matrices_.at({id, std::nullopt}); }
  GatedTargets targets(const GatedWeights& ids) const;
  /// In f32. Empty for no id.
  Rows floats(std::optional<WeightId> id) const { return id ? floats_.at(*id) : Rows(); }

 private:
  /// A weight, and the one that it shares its panels with.
  using Pair = std::pair<WeightId, std::optional<WeightId>>;

  void declare(const Operation& operation, Memory& memory);
  void add_matrix(Pair ids, Memory& memory);
  void add_floats(std::optional<WeightId> id, Memory& memory);
  bool shares_panels(const GatedWeights& ids) const;

  const Plan& plan_;
  bool cached_experts_;
  std::map<Pair, Matrix> matrices_;
  std::map<WeightId, Rows> floats_;
};

}  // namespace quern::cuda
