// Qwen1.5, Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values.
#include "models/architectures.h"

namespace quern::models {

Model describe_qwen2(Reader& file) {
  Decoder model(file);
  const SelfAttention attention = model.read_attention(Rope::Pairing::Halves);
  const FeedForward feed_forward = model.read_feed_forward();

  ValueId x = model.embed();
  for (int layer = 0; layer < model.layers(); ++layer) {
    x = model.add(x, layer, attention);
    x = model.add(x, layer, feed_forward);
  }
  return std::move(model).head(x);
}

}  // namespace quern::models
