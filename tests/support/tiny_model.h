#pragma once

#include <fmt/core.h>

#include <cmath>
#include <string>
#include <vector>

#include "gguf/file.h"
#include "plan/sampling.h"
#include "quant/quantize.h"

namespace quern {

/// A model with seeded random weights, large enough that attention and routing matter. Its
/// SentencePiece vocabulary is <unk>, BOS, <|im_end|>, <|im_start|>, the 256 bytes, and a space and
/// the letters. `gguf::write(path, TinyModel{}.file())` saves it.
struct TinyModel {
  static constexpr int kVocabulary = 4 + 256 + 27;

  std::string architecture = "llama";
  int experts = 0;  ///< half of them are used
  Format format = Format::F32;
  int layers = 2;
  int width = 64;
  int heads = 4;
  int key_heads = 2;
  int head_dim = 32;
  int hidden = 96;
  int context = 512;
  bool tied = false;
  uint64_t seed = 1;

  gguf::File file() const {
    gguf::File file;
    add_sizes(file.metadata);
    add_vocabulary(file.metadata);
    add(file, "token_embd.weight", {width, kVocabulary}, std::sqrt(width));
    for (int layer = 0; layer < layers; ++layer) add_layer(file, fmt::format("blk.{}.", layer));
    add(file, "output_norm.weight", {width});
    if (!tied) add(file, "output.weight", {width, kVocabulary}, 2);
    return file;
  }

  /// Adds a vector of values near 1, or a matrix in `format` that multiplies lengths by `gain`.
  void add(gguf::File& file, const std::string& name, Shape shape, double gain = 1) const {
    uint64_t key = seed;
    for (const char letter : name) key = mix(key, letter);
    std::vector<float> values(shape.weights());
    const bool vector = shape.all_rows() == 1;
    for (Token i = 0; i < values.size(); ++i) {
      const double draw = 2 * uniform(key, i) - 1;
      values[i] = vector ? 1 + draw / 4 : draw * gain * std::sqrt(3.0 / shape.columns);
    }
    const Format stored = vector || name.ends_with("gate_inp.weight") ? Format::F32 : format;
    file.tensors[name] = {name, stored, shape, memory_source(quantize(stored, values))};
  }

  void add_layer(gguf::File& file, const std::string& block) const {
    add(file, block + "attn_norm.weight", {width});
    add(file, block + "attn_q.weight", {width, heads * head_dim}, 2);
    add(file, block + "attn_k.weight", {width, key_heads * head_dim});
    add(file, block + "attn_v.weight", {width, key_heads * head_dim});
    add(file, block + "attn_output.weight", {heads * head_dim, width});
    if (architecture == "qwen2") {
      add(file, block + "attn_q.bias", {heads * head_dim});
      add(file, block + "attn_k.bias", {key_heads * head_dim});
      add(file, block + "attn_v.bias", {key_heads * head_dim});
    }
    if (architecture.starts_with("qwen3")) {
      add(file, block + "attn_q_norm.weight", {head_dim});
      add(file, block + "attn_k_norm.weight", {head_dim});
    }
    add(file, block + "ffn_norm.weight", {width});
    if (experts > 0) add(file, block + "ffn_gate_inp.weight", {width, experts});
    const char* const ending = experts > 0 ? "_exps.weight" : ".weight";
    const int groups = experts > 0 ? experts : 1;
    add(file, block + "ffn_gate" + ending, {width, hidden, groups});
    add(file, block + "ffn_up" + ending, {width, hidden, groups});
    add(file, block + "ffn_down" + ending, {hidden, width, groups});
  }

  void add_sizes(gguf::Metadata& metadata) const {
    const auto count = [&](const char* key, uint32_t n) { metadata.set(architecture + key, n); };
    metadata.set("general.architecture", architecture);
    count(".block_count", layers);
    count(".context_length", context);
    count(".embedding_length", width);
    count(".feed_forward_length", hidden);
    count(".attention.head_count", heads);
    count(".attention.head_count_kv", key_heads);
    count(".attention.key_length", head_dim);
    count(".attention.value_length", head_dim);
    if (experts > 0) count(".expert_count", experts);
    if (experts > 0) count(".expert_used_count", experts / 2);
    metadata.set(architecture + ".attention.layer_norm_rms_epsilon", 1e-5F);
    metadata.set(architecture + ".rope.freq_base", 10000.0F);
    if (architecture == "granitemoe") metadata.set("granitemoe.logit_scale", 2.0F);
  }

  static void add_vocabulary(gguf::Metadata& metadata) {
    constexpr int32_t kNormal = 1, kUnknown = 2, kControl = 3, kByte = 6;
    std::vector<std::string> tokens = {"<unk>", "<s>", "<|im_end|>", "<|im_start|>"};
    std::vector<int32_t> types = {kUnknown, kControl, kControl, kControl};
    for (int byte = 0; byte < 256; ++byte) tokens.push_back(fmt::format("<0x{:02X}>", byte));
    types.resize(tokens.size(), kByte);
    tokens.emplace_back("▁");
    for (char letter = 'a'; letter <= 'z'; ++letter) tokens.emplace_back(1, letter);
    types.resize(tokens.size(), kNormal);

    metadata.set("tokenizer.ggml.model", std::string("llama"));
    metadata.set("tokenizer.ggml.scores", std::vector<float>(tokens.size()));
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", types);
    metadata.set("tokenizer.ggml.unknown_token_id", uint32_t{0});
    metadata.set("tokenizer.ggml.bos_token_id", uint32_t{1});
    metadata.set("tokenizer.ggml.eos_token_id", uint32_t{2});
    metadata.set("tokenizer.chat_template",
                 std::string("{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
                             "<|im_end|>\n{% endfor %}"
                             "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"));
  }
};

}  // namespace quern
