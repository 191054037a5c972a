// Granite's mixtures: Mixtral with scales on the embedding, the scores, each branch and the logits.
#include "base/error.h"
#include "models/architectures.h"

namespace quern::models {

Model describe_granitemoe(Reader& file) {
  // Granite's files use this key to say whether the model has rotary positions at all.
  require(file.find<bool>("rope.scaling.finetuned").value_or(true),
          "{} is false; Quern does not support Granite without rotary positions",
          file.path("rope.scaling.finetuned"));
  Decoder model(file);
  const SelfAttention attention = model.read_attention(Rope::Pairing::Adjacent);
  const Mixture mixture = model.read_mixture();
  const float branch_scale = file.find_positive("residual_scale").value_or(1);

  ValueId x = model.embed(file.find_positive("embedding_scale").value_or(1));
  for (int layer = 0; layer < model.layers(); ++layer) {
    x = model.add(x, layer, attention, branch_scale);
    x = model.add(x, layer, mixture, branch_scale);
  }
  return std::move(model).head(x, 1 / file.positive("logit_scale"));
}

}  // namespace quern::models
