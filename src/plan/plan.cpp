#include "plan/plan.h"

#include <algorithm>
#include <array>

namespace quern {
namespace {

using Values = std::vector<ValueId>;

Values with(Values values, std::optional<ValueId> extra) {
  if (extra) values.push_back(*extra);
  return values;
}

Values reads(const Embed&) { return {}; }
Values reads(const Ffn& op) { return with({op.in}, op.residual.value); }
Values reads(const Norm& op) { return with({op.in}, op.residual.value); }
Values reads(const RopeStore& op) { return with(with({op.queries}, op.keys), op.values); }
Values reads(const DeltaScan& op) { return {op.in, op.decay, op.strength}; }
Values reads(const Attention& op) { return {op.queries}; }
Values reads(const Pointwise& op) { return with({op.left}, op.right); }
Values reads(const Sample& op) { return {op.logits}; }
Values reads(const Experts& op) {
  return with({op.in, op.routing.ids, op.routing.weights}, op.residual.value);
}
Values reads(const Linear& op) {
  Values values = {op.in};
  for (const auto& part : op.projections) values = with(std::move(values), part.residual.value);
  return values;
}
Values reads(const auto& op) { return {op.in}; }

Values writes(const Route& op) { return {op.out.ids, op.out.weights}; }
Values writes(const Sample&) { return {}; }
Values writes(const Linear& op) {
  Values values;
  for (const auto& part : op.projections) values.push_back(part.out);
  return values;
}
Values writes(const auto& op) { return {op.out}; }

}  // namespace

std::string_view name_of(const Operation& operation) {
  constexpr std::array kNames = {"embed",   "norm",        "linear",    "ffn",       "route",
                                 "experts", "rope_store",  "attention", "pointwise", "select_rows",
                                 "sample",  "head_linear", "conv",      "delta_scan"};
  static_assert(kNames.size() == std::variant_size_v<Operation>);
  return kNames[operation.index()];
}

std::vector<ValueId> values_read(const Operation& operation) {
  return std::visit([](const auto& op) { return reads(op); }, operation);
}

std::vector<ValueId> values_written(const Operation& operation) {
  return std::visit([](const auto& op) { return writes(op); }, operation);
}

std::vector<const Experts*> experts_of(const Plan& plan) {
  std::vector<const Experts*> all;
  for (const Operation& operation : plan.operations) {
    if (const auto* op = std::get_if<Experts>(&operation)) all.push_back(op);
  }
  return all;
}

BufferAssignment assign_buffers(const Plan& plan, std::span<const LateRead> late_reads) {
  std::vector<size_t> last_use(plan.values.size());
  for (size_t i = 0; i < plan.operations.size(); ++i) {
    for (const ValueId id : values_read(plan.operations[i])) last_use[static_cast<size_t>(id)] = i;
  }
  for (const auto& [id, operation] : late_reads) {
    size_t& last = last_use[static_cast<size_t>(id)];
    last = std::max(last, operation);
  }
  for (const ValueId id : plan.outputs) last_use[static_cast<size_t>(id)] = plan.operations.size();

  BufferAssignment result{.buffer_of = std::vector<int>(plan.values.size())};
  std::vector<size_t> busy_until;
  const auto place = [&](ValueId id, size_t now) {
    const auto fits = [&](size_t buffer) {
      const Value& shape = result.buffers[buffer];
      return busy_until[buffer] < now && shape.width == plan[id].width &&
             shape.rows == plan[id].rows;
    };
    size_t buffer = 0;
    while (buffer < busy_until.size() && !fits(buffer)) ++buffer;
    if (buffer == busy_until.size()) {
      result.buffers.push_back(plan[id]);
      busy_until.emplace_back();
    }
    busy_until[buffer] = std::max(now, last_use[static_cast<size_t>(id)]);
    result.buffer_of[static_cast<size_t>(id)] = static_cast<int>(buffer);
  };
  for (const ValueId id : plan.inputs) place(id, 0);
  for (size_t i = 0; i < plan.operations.size(); ++i) {
    for (const ValueId id : values_written(plan.operations[i])) place(id, i);
  }
  return result;
}

}  // namespace quern
