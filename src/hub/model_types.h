// The kinds of checkpoint that can be converted, by their `model_type` in config.json.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace quern::hub {

enum class Window : uint8_t {
  Never,
  IfSet,      ///< by `sliding_window`
  IfEnabled,  ///< by `use_sliding_window` as well
};

struct ModelType {
  std::string_view name;
  std::string_view architecture;
  /// What transformers assumes for the keys that config.json leaves out, beyond `kCommonDefaults`.
  /// The model has an optional feature only if its key is here.
  std::string_view defaults;
  /// GGUF stores the two halves of each query and key head interleaved.
  bool interleaves_heads = false;
  bool qkv_biases = false;
  bool head_norms = false;
  Window window = Window::Never;
};

constexpr std::string_view kCommonDefaults = R"({
    "vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
    "rms_norm_eps": 1e-6, "rope_theta": 1e4})";

inline constexpr auto kModelTypes = std::to_array<ModelType>({
    {.name = "llama",
     .architecture = "llama",
     .defaults = R"({"intermediate_size": 11008, "max_position_embeddings": 2048,
                     "attention_bias": false, "mlp_bias": false})",
     .interleaves_heads = true},
    {.name = "mistral",
     .architecture = "llama",
     .defaults = R"({"intermediate_size": 14336, "max_position_embeddings": 131072,
                     "num_key_value_heads": 8, "sliding_window": 4096, "layer_types": null})",
     .interleaves_heads = true,
     .window = Window::IfSet},
    {.name = "mixtral",
     .architecture = "llama",
     .defaults = R"({"intermediate_size": 14336, "max_position_embeddings": 131072,
                     "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
                     "num_local_experts": 8, "num_experts_per_tok": 2})",
     .interleaves_heads = true,
     .window = Window::IfSet},
    {.name = "qwen2",
     .architecture = "qwen2",
     .defaults = R"({"vocab_size": 151936, "intermediate_size": 22016,
                     "max_position_embeddings": 32768, "num_key_value_heads": 32,
                     "sliding_window": 4096, "max_window_layers": 28, "layer_types": null})",
     .qkv_biases = true,
     .window = Window::IfEnabled},
    {.name = "qwen3",
     .architecture = "qwen3",
     .defaults = R"({"vocab_size": 151936, "intermediate_size": 22016, "head_dim": 128,
                     "max_position_embeddings": 32768, "num_key_value_heads": 32,
                     "attention_bias": false,
                     "sliding_window": 4096, "max_window_layers": 28, "layer_types": null})",
     .head_norms = true,
     .window = Window::IfEnabled},
    {.name = "qwen3_moe",
     .architecture = "qwen3moe",
     .defaults = R"({"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
                     "num_hidden_layers": 24, "max_position_embeddings": 32768,
                     "num_key_value_heads": 4, "attention_bias": false, "sliding_window": 4096,
                     "num_local_experts": 128, "num_experts_per_tok": 8,
                     "moe_intermediate_size": 768, "norm_topk_prob": false})",
     .head_norms = true,
     .window = Window::IfEnabled},
    {.name = "granitemoe",
     .architecture = "granitemoe",
     .defaults = R"({"intermediate_size": 11008, "max_position_embeddings": 2048,
                     "attention_bias": false, "num_local_experts": 8, "num_experts_per_tok": 2,
                     "embedding_multiplier": 1, "residual_multiplier": 1,
                     "attention_multiplier": 1, "logits_scaling": 1})",
     .interleaves_heads = true},
});

}  // namespace quern::hub
