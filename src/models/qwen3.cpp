// Qwen3: each head of the queries and keys is normalized before it is rotated.
#include "models/architectures.h"

namespace quern::models {

Model describe_qwen3(Reader& file) {
  Decoder model(file);
  SelfAttention attention = model.read_attention(Rope::Pairing::Halves);
  attention.head_norm = true;
  const FeedForward feed_forward = model.read_feed_forward();

  ValueId x = model.embed();
  for (int layer = 0; layer < model.layers(); ++layer) {
    x = model.add(x, layer, attention);
    x = model.add(x, layer, feed_forward);
  }
  return std::move(model).head(x);
}

}  // namespace quern::models
