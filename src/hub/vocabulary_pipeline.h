#pragma once

#include "gguf/metadata.h"
#include "hub/settings.h"

namespace quern::hub {

enum class TokenizerKind { kByteLevel, kSentencePiece };

/// Recognises what tokenizer.json does to a text before it merges, by the structure and the
/// patterns of its steps, and sets the keys that say the same. Refuses any other step by name.
TokenizerKind add_pipeline(gguf::Metadata& metadata, const Settings& tokenizer);

/// The tokens that tokenizer.json's post-processor puts around a text.
struct Frame {
  std::vector<std::string> before;
  std::vector<std::string> after;
};
Frame read_frame(const Settings& tokenizer);

}  // namespace quern::hub
