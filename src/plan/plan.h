#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "plan/operations.h"
#include "plan/pool.h"
#include "quant/tensor.h"

namespace quern {

/// A matrix of 32-bit elements: floats, except for the ids of a `Routing`.
struct Value {
  enum class Rows : uint8_t {
    Tokens,   ///< one for each token of the step
    Outputs,  ///< one for each output row of the step
  };
  int width = 0;
  Rows rows = Rows::Tokens;
};

/// Paged state: one layer's keys and values for each position.
struct Cache {
  int heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  /// Above 0, no attention sees more positions than this, and the pages are from `Pool::Window`.
  int window = 0;
  /// There is one head, whose value is the start of its key and is stored only there.
  bool latent = false;

  Pool pool() const { return window > 0 ? Pool::Window : Pool::Full; }
};

/// State of fixed size, in f32, for each slot. Its layout is the back end's own.
struct State {
  int64_t floats = 0;
};

/// A model as a straight list of operations, recorded once at load. It knows no device.
struct Plan {
  std::vector<Value> values;
  std::vector<Tensor> weights;
  std::vector<Cache> caches;
  std::vector<State> states;
  std::vector<Operation> operations;
  std::vector<ValueId> inputs;   ///< values that each step brings from the host
  std::vector<ValueId> outputs;  ///< values that a step may ask for, such as the logits

  const Value& operator[](ValueId id) const { return values[static_cast<size_t>(id)]; }
  const Tensor& operator[](WeightId id) const { return weights[static_cast<size_t>(id)]; }
  const Cache& operator[](CacheId id) const { return caches[static_cast<size_t>(id)]; }
  const State& operator[](StateId id) const { return states[static_cast<size_t>(id)]; }
};

/// Such as "rope_store".
std::string_view name_of(const Operation& operation);
std::vector<ValueId> values_read(const Operation& operation);
std::vector<ValueId> values_written(const Operation& operation);

/// They point into the plan.
std::vector<const Experts*> experts_of(const Plan& plan);

/// Which values may share memory. An operation's outputs never share with its inputs.
struct BufferAssignment {
  std::vector<Value> buffers;
  std::vector<int> buffer_of;  ///< by value
};
/// A back end that fuses operations reads some values later than the plan says.
struct LateRead {
  ValueId value;
  size_t operation;
};
BufferAssignment assign_buffers(const Plan& plan, std::span<const LateRead> late_reads = {});

}  // namespace quern
