#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <vector>

#include "gguf/metadata.h"
#include "text/tokenizer.h"
#include "text/tokenizer/token_table.h"

namespace quern::text {

using Strings = std::vector<std::string>;

/// A small vocabulary, in which tokens 0 to 255 stand for the bytes.
class TestVocabulary {
 public:
  static TestVocabulary byte_level(const std::string& pre = "gpt-2") {
    TestVocabulary vocabulary;
    for (int byte = 0, spare = 256; byte < 256; ++byte) {
      const int code = byte <= 32 || (byte >= 127 && byte <= 160) || byte == 173 ? spare++ : byte;
      vocabulary.add(code < 128 ? std::string(1, static_cast<char>(code))
                                : std::string{static_cast<char>(192 + code / 64),
                                              static_cast<char>(128 + code % 64)});
    }
    vocabulary.set("model", "gpt2").set("pre", pre);
    return vocabulary;
  }

  /// 256 is <s>, 257 is </s>, and 258 is the space.
  static TestVocabulary sentencepiece() {
    TestVocabulary vocabulary;
    for (int byte = 0; byte < 256; ++byte) {
      vocabulary.add(fmt::format("<0x{:02X}>", byte), TokenType::kByte);
    }
    vocabulary.set("model", "llama");
    vocabulary.set("bos_token_id", vocabulary.add("<s>", TokenType::kControl));
    vocabulary.set("eos_token_id", vocabulary.add("</s>", TokenType::kControl));
    vocabulary.add("▁");
    return vocabulary;
  }

  Token add(const std::string& spelling, TokenType type = TokenType::kNormal) {
    tokens.push_back(spelling);
    types.push_back(static_cast<int>(type));
    scores.push_back(-static_cast<float>(tokens.size()));
    return static_cast<Token>(tokens.size() - 1);
  }

  /// Adds a merge, and the tokens that it needs.
  void merge(const std::string& left, const std::string& right) {
    for (const std::string& spelling : {left, right, left + right}) {
      if (std::ranges::count(tokens, spelling) == 0) add(spelling);
    }
    merges.push_back(left + " " + right);
  }

  TestVocabulary& set(const std::string& key, gguf::Value value) {
    keys.set("tokenizer.ggml." + key, std::move(value));
    return *this;
  }

  gguf::Metadata metadata() const {
    TestVocabulary all = *this;
    all.set("tokens", tokens).set("token_type", types).set("scores", scores).set("merges", merges);
    return all.keys;
  }

  Tokenizer build() const { return Tokenizer(metadata()); }

  Strings tokens;
  std::vector<int> types;
  std::vector<float> scores;
  Strings merges;
  gguf::Metadata keys;
};

/// The bytes of each token of a text, with control tokens parsed and no BOS added.
inline Strings pieces(const Tokenizer& tokenizer, std::string_view text) {
  Strings pieces;
  for (const Token token : tokenizer.encode(text, {.add_bos = false, .parse_control = true})) {
    pieces.emplace_back(tokenizer.bytes(token));
  }
  return pieces;
}

inline std::string repeat(std::string_view text, int count) {
  std::string repeated;
  while (count-- > 0) repeated += text;
  return repeated;
}

inline Reporter notes_into(Strings& notes) {
  return {.note = [&notes](std::string_view line) { notes.emplace_back(line); }};
}

}  // namespace quern::text
