#include "engine/need.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/overloaded.h"
#include "plan/residency.h"

namespace quern {
namespace {

/// A CPU fills a matrix up to strips of rows, and some formats' scales to whole lines. A GPU fills
/// it up to panels of rows and chunks of columns.
uint64_t padded_bytes(const Tensor& weight, bool gpu) {
  const auto [columns, rows, groups] = weight.shape;
  if (weight.shape.all_rows() == 1) return sizeof(float) * columns;
  const int64_t weights =
      gpu ? round_up(columns, 256) * round_up(rows, 16) : columns * round_up(rows, 64);
  const uint64_t bytes = held_size(weight.format, weights) * groups;
  return gpu ? bytes : bytes + bytes / 64;
}

uint64_t pool_bytes(const Plan& plan, const Capacity& capacity, Pool pool) {
  return static_cast<uint64_t>(entry_bytes(plan, capacity, pool)) * capacity.entries(pool);
}

}  // namespace

Needs::Needs(Plan plan)
    : plan_(std::move(plan)),
      padded_{.caches = plan_.caches, .states = plan_.states},
      buffers_(assign_buffers(plan_).buffers) {
  for (Cache& cache : padded_.caches) {
    const unsigned wider = std::max({cache.key_dim, cache.value_dim, 64});
    cache.key_dim = cache.value_dim = wider > 512 ? round_up(wider, 64) : std::bit_ceil(wider);
  }
  for (const Tensor& weight : plan_.weights) {
    weights_ += weight.held_bytes();
    for (const bool gpu : {false, true}) held_[gpu] += padded_bytes(weight, gpu);
  }
  for (const Experts* op : experts_of(plan_)) {
    uint64_t one = 0;
    for (const WeightId id : {op->weights.gate, op->weights.up, op->weights.down}) {
      for (const bool gpu : {false, true}) experts_[gpu] += padded_bytes(plan_[id], gpu);
      one += padded_bytes(plan_[id], false) / plan_[id].shape.groups;
    }
    least_expert_cache_ = std::max(least_expert_cache_, kFewestCachedExperts * one);
  }
}

MemoryNeed Needs::bare(const Capacity& capacity) const {
  MemoryNeed need = {.weights = weights_,
                     .cache = pool_bytes(plan_, capacity, Pool::Full),
                     .state = pool_bytes(plan_, capacity, Pool::Window) +
                              pool_bytes(plan_, capacity, Pool::Slots)};
  for (const Value& buffer : buffers_) {
    need.buffers += sizeof(float) * capacity.rows(buffer) * buffer.width;
  }
  return need;
}

MemoryNeed Needs::on_device(const Capacity& capacity, bool gpu) const {
  const Plan& pools = gpu ? padded_ : plan_;
  return {
      .weights = held_[gpu],
      .cache = pool_bytes(pools, capacity, Pool::Full),
      .state = pool_bytes(pools, capacity, Pool::Window) + pool_bytes(pools, capacity, Pool::Slots),
      .buffers = bare(capacity).buffers + scratch(capacity, gpu)};
}

// Operations of one kind share their scratch. The factors are bytes for each column: the product's
// input in the form that its kernels read, the hidden rows in f32, and each slot's result.
uint64_t Needs::scratch(const Capacity& capacity, bool gpu) const {
  std::array<uint64_t, std::variant_size_v<Operation>> by_kind{};
  const auto rows = [&](ValueId id) -> uint64_t { return capacity.rows(plan_[id]); };
  const auto input = [&](const auto& op) {
    return 3 * rows(op.in) * round_up(plan_[op.in].width, 256);
  };
  const auto ffn = [&](const Ffn& op) {
    return input(op) + 11 * rows(op.in) * plan_[op.weights.gate].shape.rows;
  };
  const auto experts = [&](const Experts& op) {
    const auto [width, hidden, count] = plan_[op.weights.gate].shape;
    const uint64_t slots = rows(op.in) * plan_[op.routing.ids].width;
    const uint64_t places = slots + 8 * std::min<uint64_t>(slots, count);
    return places * ((is_float(plan_[op.weights.gate].format) ? 12 : 7) * width + 12 * hidden);
  };
  // The parts of tokens whose positions are split among threads or blocks, and the lists of pages.
  const auto attention = [&](const Attention& op) {
    const uint64_t parts = std::min<uint64_t>(rows(op.queries), 64) * (gpu ? 1200 : 256);
    return sizeof(float) *
           (parts * (padded_[op.cache].value_dim + 4) +
            std::min<uint64_t>(uint64_t{1} * capacity.pages * capacity.spans, 1 << 23));
  };
  // A GPU ranks all tokens of each row. The host may get a copy of the logits.
  const auto sample = [&](const Sample& op) {
    const uint64_t tokens = plan_[op.logits].width;
    return rows(op.logits) * (gpu ? 13 * tokens + (32 << 10) : sizeof(float) * tokens);
  };
  const Overloaded bytes_of{
      ffn,
      experts,
      attention,
      [&](const Linear& op) { return input(op); },
      [&](const HeadLinear& op) { return 3 * input(op); },
      [&](const Route& op) { return sizeof(float) * rows(op.in) * plan_[op.router].shape.rows; },
      sample,
      [](const auto&) { return uint64_t{0}; }};
  for (const Operation& operation : plan_.operations) {
    uint64_t& most = by_kind[operation.index()];
    most = std::max<uint64_t>(
        most, std::visit([&](const auto& op) -> uint64_t { return bytes_of(op); }, operation));
  }
  // Two recorded steps for each count of sequences.
  const uint64_t graphs =
      gpu ? uint64_t{10 << 10} * std::min(capacity.spans, 64) * plan_.operations.size() : 0;
  return std::accumulate(by_kind.begin(), by_kind.end(), graphs);
}

}  // namespace quern
