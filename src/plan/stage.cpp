#include "plan/stage.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "base/overloaded.h"

namespace quern {
namespace {

/// Calls `body` with each of an operation's weights, caches and states, by reference.
void for_each_id(Operation& operation, const auto& body) {
  const auto one = Overloaded{[&]<typename Id>(std::optional<Id>& id) {
                                if (id) body(*id);
                              },
                              [&]<typename Id>(Id& id) { body(id); }};
  const auto all = [&](auto&... ids) { (one(ids), ...); };
  const auto gated = [&](GatedWeights& ids) {
    all(ids.gate, ids.up, ids.down);
    for (Adjustment* each : {&ids.gate_adjustment, &ids.up_adjustment, &ids.down_adjustment}) {
      all(each->scale, each->bias);
    }
  };
  const auto linear = [&](Linear& op) {
    for (Linear::Projection& projection : op.projections) all(projection.weight, projection.bias);
  };
  const auto ffn = [&](Ffn& op) {
    gated(op.weights);
    all(op.share);
  };
  std::visit(Overloaded{linear, ffn, [&](Embed& op) { all(op.table); },
                        [&](Norm& op) { all(op.weight); }, [&](HeadLinear& op) { all(op.weight); },
                        [&](Route& op) { all(op.router, op.bias, op.selection_bias); },
                        [&](Experts& op) { gated(op.weights); },
                        [&](RopeStore& op) { all(op.query_norm, op.key_norm, op.cache); },
                        [&](Attention& op) { all(op.slopes, op.sinks, op.cache); },
                        [&](Conv& op) { all(op.weight, op.state); },
                        [&](DeltaScan& op) { all(op.rate, op.decay_bias, op.state); },
                        [](Pointwise&) {}, [](SelectRows&) {}, [](Sample&) {}},
             operation);
}

std::set<CacheId> caches_used(std::span<const Operation> operations) {
  std::set<CacheId> caches;
  for (const Operation& operation : operations) {
    if (const auto* op = std::get_if<RopeStore>(&operation)) caches.insert(op->cache);
    if (const auto* op = std::get_if<Attention>(&operation)) caches.insert(op->cache);
  }
  return caches;
}

/// Copies entries of a plan into a stage's list as they are first named, and renumbers their ids.
template <typename Id, typename Entry>
auto adopter(const Plan& plan, std::vector<Entry>& entries) {
  return [&plan, &entries, known = std::make_shared<std::map<Id, Id>>()](Id& id) {
    const auto [entry, fresh] = known->try_emplace(id, static_cast<Id>(entries.size()));
    if (fresh) entries.push_back(plan[id]);
    id = entry->second;
  };
}

}  // namespace

std::vector<WeightId> weights_read(Operation operation) {
  std::vector<WeightId> ids;
  for_each_id(operation, Overloaded{[&](WeightId id) { ids.push_back(id); }, [](auto) {}});
  return ids;
}

bool can_cut(const Plan& plan, size_t operation) {
  const std::span before = std::span(plan.operations).first(operation);
  const std::set<CacheId> earlier = caches_used(before);
  const auto drops_rows = [](const Operation& each) {
    return std::holds_alternative<SelectRows>(each);
  };
  return std::ranges::none_of(before, drops_rows) &&
         std::ranges::none_of(caches_used(std::span(plan.operations).subspan(operation)),
                              [&](CacheId id) { return earlier.contains(id); });
}

std::vector<ValueId> crossing(const Plan& plan, size_t operation) {
  std::set<ValueId> needed;
  for (size_t index = plan.operations.size(); index-- > operation;) {
    for (const ValueId id : values_written(plan.operations[index])) needed.erase(id);
    for (const ValueId id : values_read(plan.operations[index])) needed.insert(id);
  }
  return {needed.begin(), needed.end()};
}

Plan stage_of(const Plan& plan, size_t first, size_t end) {
  Plan stage = {.values = plan.values,
                .operations = {plan.operations.begin() + first, plan.operations.begin() + end},
                .inputs = crossing(plan, first),
                .outputs = end == plan.operations.size() ? plan.outputs : crossing(plan, end)};
  const Overloaded adopt{adopter<WeightId>(plan, stage.weights),
                         adopter<CacheId>(plan, stage.caches),
                         adopter<StateId>(plan, stage.states)};
  for (Operation& operation : stage.operations) for_each_id(operation, adopt);
  return stage;
}

Handover::Handover(const Plan& plan, size_t operation, int most_tokens) {
  size_t bytes = 0;
  for (const ValueId id : crossing(plan, operation)) {
    bytes += row_bytes_.emplace_back(plan[id].width * sizeof(float));
    outputs_.push_back({id});
    inputs_.push_back({id});
  }
  memory_.resize(bytes * most_tokens);
}

std::span<std::byte> Handover::arrange(size_t tokens) {
  size_t used = 0;
  for (size_t i = 0; i < row_bytes_.size(); ++i) {
    const size_t bytes = tokens * row_bytes_[i];
    require(bytes <= memory_.size() - used, "a step has {} tokens, which is too many", tokens);
    inputs_[i].rows = outputs_[i].rows = std::span(memory_).subspan(used, bytes);
    used += bytes;
  }
  return std::span(memory_).first(used);
}

}  // namespace quern
