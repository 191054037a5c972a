#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace quern::text {

/// What byte-level BPE needs to know, and a GGUF file gives only by name.
struct PreTokenizer {
  /// Values of `tokenizer.ggml.pre`. Conversion writes the first.
  std::vector<std::string_view> names;
  /// As tokenizer.json has them. Each in turn cuts every piece at both ends of each match.
  std::vector<std::string_view> patterns;
  bool nfc = false;
  /// A word that is a token is that token, wherever the merges would lead.
  bool ignore_merges = false;
  /// Where the file does not say.
  bool add_bos = false;
};

/// The pattern that is built into tokenizer.json's `ByteLevel` step.
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

std::span<const PreTokenizer> pre_tokenizers();

/// Refuses an unknown name, with a list of the known.
const PreTokenizer& pre_tokenizer(std::string_view name);

}  // namespace quern::text
