// Qwen3's mixtures: Qwen3 with many small experts in every layer.
#include "models/architectures.h"

namespace quern::models {

Model describe_qwen3moe(Reader& file) {
  Decoder model(file);
  SelfAttention attention = model.read_attention(Rope::Pairing::Halves);
  attention.head_norm = true;
  const Mixture mixture = model.read_mixture();

  ValueId x = model.embed();
  for (int layer = 0; layer < model.layers(); ++layer) {
    x = model.add(x, layer, attention);
    x = model.add(x, layer, mixture);
  }
  return std::move(model).head(x);
}

}  // namespace quern::models
