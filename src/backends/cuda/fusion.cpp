#include "backends/cuda/fusion.h"

#include <algorithm>

#include "backends/cuda/kernels.h"
#include "base/overloaded.h"

namespace quern::cuda {
namespace {

bool multiplies(const Operation& operation, ValueId value, bool cached_experts) {
  return std::visit(Overloaded{[&](const Linear& op) { return op.in == value; },
                               [&](const Ffn& op) { return op.in == value; },
                               [&](const Route& op) { return op.in == value; },
                               [&](const Experts& op) { return op.in == value && !cached_experts; },
                               [](const auto&) { return false; }},
                    operation);
}

bool is_plain(const Norm& op) { return !op.residual.value && op.residual.scale == 1; }

std::map<ValueId, const Norm*> foldable_norms(const Plan& plan, bool cached_experts) {
  std::map<ValueId, const Norm*> norms;
  for (const Operation& operation : plan.operations) {
    const auto* op = std::get_if<Norm>(&operation);
    if (op != nullptr && is_plain(*op) && plan[op->weight].shape.columns == plan[op->in].width) {
      norms[op->out] = op;
    }
  }
  for (const ValueId id : plan.outputs) norms.erase(id);
  for (const Operation& operation : plan.operations) {
    const std::vector<ValueId> read = values_read(operation);
    for (const ValueId id : read) {
      if (!multiplies(operation, id, cached_experts) || std::ranges::count(read, id) > 1)
        norms.erase(id);
    }
  }
  return norms;
}

/// Finds runs of operations. Each method looks at the one that starts at an index.
class Matcher {
 public:
  explicit Matcher(const Plan& plan) : plan_(plan) {
    for (const ValueId id : plan.outputs) ++readers_[id];
    for (const Operation& operation : plan.operations) {
      for (const ValueId id : values_read(operation)) ++readers_[id];
    }
  }

  template <typename Op>
  const Op* at(size_t index) const {
    return index < plan_.operations.size() ? std::get_if<Op>(&plan_.operations[index]) : nullptr;
  }

  /// The choice is written last, so nothing but the mixing may read it.
  bool route_and_experts(size_t index) const {
    const auto* route = at<Route>(index);
    const auto* experts = at<Experts>(index + 1);
    return route != nullptr && experts != nullptr && experts->routing.ids == route->out.ids &&
           experts->routing.weights == route->out.weights &&
           std::ranges::count(values_read(*experts), route->out.weights) == 1 &&
           plan_[route->router].shape.rows == plan_[experts->weights.gate].shape.groups;
  }

  bool ffn_and_route(size_t index) const {
    const auto* ffn = at<Ffn>(index);
    const auto* route = at<Route>(index + 1);
    return ffn != nullptr && route != nullptr && ffn->in == route->in;
  }

  bool rotation_and_attention(size_t index) const {
    const auto* rotation = at<RopeStore>(index);
    const auto* attention = at<Attention>(index + 1);
    if (rotation == nullptr || attention == nullptr) return false;
    const Cache& cache = plan_[rotation->cache];
    return attention->queries == rotation->out && attention->cache == rotation->cache &&
           !cache.latent && std::max(cache.key_dim, cache.value_dim) <= kMostRotatedWithin;
  }

  bool gated(size_t index) const {
    const auto* gate = at<Pointwise>(index + 1);
    const auto is = [&](Pointwise::Function function, ValueId left) {
      return gate != nullptr && gate->function == function && gate->scale == 1 &&
             feeds_only(left, gate->left) && gate->right &&
             plan_[*gate->right].width == plan_[left].width;
    };
    if (const auto* op = at<Norm>(index)) {
      return is_plain(*op) && is(Pointwise::Function::TimesSilu, op->out);
    }
    // The attention may write its queries itself.
    const auto* op = at<Attention>(index);
    return op != nullptr && is(Pointwise::Function::TimesSigmoid, op->out) &&
           gate->right != op->queries;
  }

  bool delta_net(size_t index) const {
    const auto* conv = at<Conv>(index);
    const auto* scan = at<DeltaScan>(index + 1);
    const auto* norm = at<Norm>(index + 2);
    return conv != nullptr && scan != nullptr && norm != nullptr && gated(index + 2) &&
           feeds_only(conv->out, scan->in) && feeds_only(scan->out, norm->in) &&
           plan_[conv->weight].shape.columns == DeltaNet::kTaps &&
           scan->heads.key_dim == DeltaNet::kDim && scan->heads.value_dim == DeltaNet::kDim &&
           plan_[norm->weight].shape.columns == DeltaNet::kDim;
  }

 private:
  bool feeds_only(ValueId out, ValueId in) const { return out == in && readers_.at(out) == 1; }

  const Plan& plan_;
  std::map<ValueId, int> readers_;
};

}  // namespace

Fusion::Fusion(const Plan& plan, bool cached_experts)
    : norms(foldable_norms(plan, cached_experts)) {
  const Matcher match(plan);
  const auto keep_inputs = [&](size_t first, size_t last) {
    for (size_t index = first; index < last; ++index) {
      for (const ValueId id : values_read(plan.operations[index])) late_reads.push_back({id, last});
    }
  };
  for (size_t index = 0; index < plan.operations.size(); ++index) {
    for (const ValueId id : values_read(plan.operations[index])) {
      if (norms.contains(id)) late_reads.push_back({norms[id]->in, index});
    }
    if (!cached_experts && match.route_and_experts(index))
      routes[index + 1] = match.at<Route>(index);
    if (match.ffn_and_route(index)) early_scores[index] = match.at<Route>(index + 1);
    if (match.rotation_and_attention(index)) {
      rotations[index + 1] = match.at<RopeStore>(index);
      keep_inputs(index, index + (match.gated(index + 1) ? 2 : 1));
    }
    if (match.gated(index)) {
      gates[index] = match.at<Pointwise>(index + 1);
      keep_inputs(index, index + 1);
    }
    if (match.delta_net(index)) {
      nets.insert(index);
      keep_inputs(index, index + 3);
    }
  }
}

}  // namespace quern::cuda
