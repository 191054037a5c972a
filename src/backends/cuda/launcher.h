#pragma once

#include <map>
#include <vector>

#include "backends/cuda/expert_cache.h"
#include "backends/cuda/fusion.h"
#include "backends/cuda/pools.h"
#include "backends/cuda/products.h"
#include "backends/cuda/step_table.h"
#include "backends/cuda/weights.h"

namespace quern::cuda {

/// Turns a plan's operations into launches. It holds the values and the scratch memory.
class Launcher {
 public:
  /// `cache` is null if the experts are among the weights.
  Launcher(const Plan& plan, const Capacity& capacity, const Weights& weights, const Pools& pools,
           ExpertCache* cache, Queue& queue, Memory& memory);
  /// Once the memory is committed.
  void load() const;

  void run(const Pass& pass, const StepView& step);
  /// All the rows that there is room for.
  Rows buffer(ValueId id) const { return buffers_[buffer_of_[static_cast<size_t>(id)]]; }

 private:
  void reserve(const auto&, Memory&) {}
  void reserve(const Linear& op, Memory& memory);
  void reserve(const HeadLinear& op, Memory& memory);
  void reserve(const Ffn& op, Memory& memory);
  void reserve(const Route& op, Memory& memory);
  void reserve(const Experts& op, Memory& memory);
  void reserve(const RopeStore& op, Memory& memory);
  void reserve(const Attention& op, Memory& memory);
  void reserve(const Sample& op, Memory& memory);

  void run(const Embed& op);
  void run(const Norm& op);
  void run(const Linear& op);
  void run(const HeadLinear& op);
  void run(const Ffn& op);
  void run(const Route& op);
  void run(const Experts& op);
  void run(const RopeStore& op);
  void run(const Attention& op);
  void run(const Conv& op);
  void run(const DeltaScan& op);
  void run(const Pointwise& op);
  void run(const SelectRows& op);
  void run(const Sample& op);

  /// The pass's rows; none for no value.
  Rows rows(std::optional<ValueId> id) const;
  Operand operand(ValueId id) const;
  Phase phase_of(ValueId id) const;
  /// Of either or both.
  Scoring scoring(const Route* route, const Ffn* shared) const;
  Choice choice(const Route& op) const;
  /// Routes other rows than its own.
  void guess(const Route& op, Rows in, Rows ids);
  /// With the gate that follows, if that is fused.
  Norming norming(size_t index) const;
  Runs runs() const { return {step_.spans, pass_.spans, pass_.longest_span}; }
  Scanning scanning(const DeltaScan& op) const;
  Rotation rotation(const RopeStore& op) const;
  /// Of a generated token.
  int most_splits(const Attention& op) const;
  /// For each head, over all tokens.
  int64_t most_partials(const Attention& op) const;
  Attending attending(const Attention& op) const;
  /// The rotation that an operation of this pass takes over, if any.
  const RopeStore* rotation_within(size_t operation) const;
  /// Whether an operation of this pass does a whole delta net.
  bool starts_net(size_t operation) const;

  const Plan& plan_;
  const Weights& weights_;
  const Pools& pools_;
  ExpertCache* cache_;
  Queue& queue_;
  const Fusion fusion_;
  Products products_;
  std::vector<int> buffer_of_;
  std::vector<Rows> buffers_;
  std::map<std::vector<double>, double*> frequencies_;
  std::vector<Target> targets_;
  float* router_logits_ = nullptr;
  float* guessed_weights_ = nullptr;
  float* shares_ = nullptr;
  std::map<size_t, unsigned*> net_readers_;  ///< by operation
  float* partials_ = nullptr;
  Drawing drawing_{};

  Pass pass_;
  StepView step_;
};

}  // namespace quern::cuda
