// The blocks that decoder-only transformers are made of.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "models/model.h"
#include "models/reader.h"
#include "plan/builder.h"

namespace quern::models {

/// Grouped-query attention with rotary positions.
struct SelfAttention {
  int heads = 0;
  Cache cache;
  Rope rope;
  std::vector<int> windows;    ///< by layer; 0 sees every position
  std::optional<float> scale;  ///< of the scores; 1 / sqrt(key_dim) unless given
  bool head_norm = false;      ///< whether each head of the queries and keys is normalized
};

/// SwiGLU.
struct FeedForward {
  int width = 0;
};

/// SwiGLU experts, a few of which a router picks for each token.
struct Mixture {
  int experts = 0;
  int width = 0;
  RouteOptions routing;
};

/// Records a model block by block. A block reads its sizes from the metadata once, and is then
/// applied in any number of layers as `x + scale × block(norm(x))`. Biases are used where the file
/// has them.
class Decoder {
 public:
  explicit Decoder(Reader& file);

  int layers() const { return layers_; }

  SelfAttention read_attention(Rope::Pairing pairing);
  FeedForward read_feed_forward();
  Mixture read_mixture();

  ValueId embed(float scale = 1);
  ValueId add(ValueId x, int layer, const SelfAttention& block, float scale = 1);
  ValueId add(ValueId x, int layer, const FeedForward& block, float scale = 1);
  ValueId add(ValueId x, int layer, const Mixture& block, float scale = 1);
  /// The final norm, the output head, whose logits are multiplied by `scale`, and sampling.
  Model head(ValueId x, float scale = 1) &&;

 private:
  ValueId norm(ValueId x, const std::string& name);
  Projection projection(const std::string& name, Shape shape, Residual residual = {});
  std::vector<int> read_windows();

  Reader& file_;
  PlanBuilder plan_;
  int layers_;
  int width_;
  int vocabulary_;
  int trained_context_;
  float epsilon_;
};

}  // namespace quern::models
