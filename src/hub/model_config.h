#pragma once

#include <cstdint>
#include <vector>

#include "gguf/metadata.h"
#include "hub/model_types.h"
#include "hub/settings.h"

namespace quern::hub {

/// What config.json says about the text model.
struct ModelConfig {
  const ModelType* type = nullptr;
  int64_t vocabulary = 0;
  int64_t layers = 0;
  int64_t width = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t ffn_width = 0;  ///< of one expert, where there are experts
  int64_t experts = 0;
  bool attention_biases = false;
  bool ffn_biases = false;
  bool tied = false;                 ///< the embedding may serve as the output head
  std::vector<float> rope_divisors;  ///< one for each frequency, or none
  gguf::Metadata metadata;
};

/// Reads config.json as transformers does, and refuses mathematics that GGUF's keys cannot express.
ModelConfig read_model_config(const Settings& file);

/// Sets the `general.sampling.*` keys from generation_config.json.
void add_sampling(gguf::Metadata& metadata, const Settings& generation);

}  // namespace quern::hub
