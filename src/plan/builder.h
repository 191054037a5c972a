#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "plan/plan.h"

namespace quern {

// What the builder's methods take: the fields of operations.h, with tensors in place of ids.

struct LinearOptions {
  std::optional<Tensor> bias;
  std::optional<ValueId> residual;
  float scale = 1;  ///< of the product and its bias, but not of the residual
};

struct Projection {
  Tensor weight;
  LinearOptions options;
};

struct GatedTensors {
  Tensor gate;
  Tensor up;
  Tensor down;
  Activation activation = Activation::Silu;
};

struct RouteOptions {
  int slots = 1;  ///< experts for each token
  Route::Scoring scoring = Route::Scoring::Softmax;
  std::optional<Tensor> selection_bias;
  int groups = 1;
  int groups_used = 1;
  bool renormalize = true;
  float scale = 1;
};

struct RopeOptions {
  Rope rope;
  std::optional<Tensor> query_norm;
  std::optional<Tensor> key_norm;
  float epsilon = 0;
};

struct AttentionOptions {
  std::optional<float> scale;  ///< 1 / sqrt(key_dim) unless given
  int window = 0;
  float soft_cap = 0;
  std::optional<Tensor> slopes;
  std::optional<Tensor> sinks;
};

/// Records operations into a plan and returns the values that they write:
///
///   x = plan.ffn(plan.norm(x, ffn_norm, epsilon), {gate, up, down}, {x});
///
/// Every shape, kind of row and option is checked here, so a back end may trust a plan. Tensors
/// with the same name are one weight. All but `embed`, `rope_store`, `attention` and `select_rows`
/// also run on output rows.
class PlanBuilder {
 public:
  /// A value that each step brings from the host.
  ValueId input(int width, Value::Rows rows = Value::Rows::Tokens);
  Routing routing_input(int slots, Value::Rows rows = Value::Rows::Tokens);
  /// Lets a step ask for `value`, and returns it.
  ValueId output(ValueId value);
  /// One `rope_store` writes a cache; any number of later `attention`s read it.
  CacheId cache(Cache shape);

  ValueId embed(const Tensor& table, float scale = 1);
  ValueId norm(ValueId in, const Tensor& weight, float epsilon);
  ValueId linear(ValueId in, const Tensor& weight, const LinearOptions& options = {});
  /// Several products that share their input, in one operation. Returns a value for each.
  std::vector<ValueId> linears(ValueId in, const std::vector<Projection>& projections);
  ValueId ffn(ValueId in, const GatedTensors& weights, Residual residual = {});
  Routing route(ValueId in, const Tensor& router, const RouteOptions& options);
  ValueId experts(ValueId in, Routing routing, const GatedTensors& weights, Residual residual = {});
  /// Returns the rotated queries.
  ValueId rope_store(ValueId queries, ValueId keys, ValueId values, CacheId cache,
                     const RopeOptions& options);
  ValueId attention(ValueId queries, CacheId cache, const AttentionOptions& options = {});
  ValueId pointwise(Pointwise::Function function, ValueId left,
                    std::optional<ValueId> right = std::nullopt, float scale = 1);
  ValueId select_rows(ValueId in);
  /// Must be the last operation.
  void sample(ValueId logits);

  int width(ValueId value) const { return shape_of(value).width; }

  Plan finish() && { return std::move(plan_); }

 private:
  enum class Element : uint8_t { Float, Id };

  ValueId add_value(Value shape, Element element = Element::Float);
  WeightId add_weight(const Tensor& tensor, Shape expected);
  std::optional<WeightId> add_vector(const std::optional<Tensor>& tensor, int length);
  GatedWeights add_gated(const GatedTensors& weights, int width, int64_t groups);
  /// The value that a product with `weight` writes.
  ValueId add_product(Value in, const Tensor& weight, const Residual& residual);
  void record(Operation operation);

  Value shape_of(ValueId value) const;
  Value operand(ValueId value, Element element = Element::Float) const;
  Cache shape_of(CacheId cache) const;
  /// The number of heads in `queries`, which must suit `cache`.
  int query_heads(ValueId queries, const Cache& cache) const;

  Plan plan_;
  std::vector<Element> elements_;  ///< by value
  std::vector<bool> stored_;       ///< by cache
  std::unordered_map<std::string, WeightId> weight_ids_;
};

}  // namespace quern
