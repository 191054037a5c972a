// Llama. Mistral adds a sliding window, and Mixtral puts experts in place of the feed-forward.
#include "models/architectures.h"

namespace quern::models {

Model describe_llama(Reader& file) {
  Decoder model(file);
  // Converters reorder the rows of Q and K, so that the halves of a head become adjacent pairs.
  const SelfAttention attention = model.read_attention(Rope::Pairing::Adjacent);
  const bool mixtral = file.find_count("expert_count", kMaxExperts).has_value();
  const Mixture mixture = mixtral ? model.read_mixture() : Mixture{};
  const FeedForward feed_forward = model.read_feed_forward();

  ValueId x = model.embed();
  for (int layer = 0; layer < model.layers(); ++layer) {
    x = model.add(x, layer, attention);
    x = mixtral ? model.add(x, layer, mixture) : model.add(x, layer, feed_forward);
  }
  return std::move(model).head(x);
}

}  // namespace quern::models
