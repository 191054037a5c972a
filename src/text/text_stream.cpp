#include "text/text_stream.h"

#include <algorithm>

#include "text/reasoning.h"
#include "text/stop_strings.h"
#include "text/utf8.h"

namespace quern::text {

/// Bytes pass through three stages: into characters, into reasoning or content, past the stops.
class TextStream::State {
 public:
  State(const Tokenizer& tokenizer, std::span<const Token> prompt, const Options& options)
      : tokenizer_(tokenizer), stops_(options.stops) {
    const bool starts_text = prompt.empty() || (prompt.size() == 1 && prompt[0] == tokenizer.bos());
    drops_space_ = tokenizer.prefixes_space() && (options.chat || starts_text);
    constexpr size_t kTagTokens = 32;  // Enough for a tag and its line breaks, spelled bytewise.
    if (options.chat) {
      reasoning_.emplace(tokenizer.decode(prompt.last(std::min(prompt.size(), kTagTokens))));
    }
  }

  TextDelta push(Token token) {
    std::string_view bytes = tokenizer_.bytes(token);
    if (stop()) return {};
    if (tokenizer_.is_control(token) && !ReasoningSplitter::is_tag(bytes)) {
      return push_control(bytes);
    }
    if (drops_space_ && !bytes.empty()) {
      if (bytes.starts_with(' ')) bytes.remove_prefix(1);
      drops_space_ = false;
    }
    TextDelta delta = split(characters_.push(bytes));
    delta.content = stops_.push(delta.content);
    return delta;
  }

  TextDelta finish() {
    if (stop()) return {};
    TextDelta delta = split(characters_.finish());
    if (reasoning_) {
      const TextDelta rest = reasoning_->finish();
      delta.reasoning += rest.reasoning;
      delta.content += rest.content;
    }
    delta.content = stops_.push(delta.content);
    delta.content += stops_.finish();
    return delta;
  }

  const std::optional<std::string>& stop() const { return stops_.met(); }

 private:
  TextDelta split(std::string text) {
    return reasoning_ ? reasoning_->push(text) : TextDelta{.content = std::move(text)};
  }

  /// A control token has no text, but a stop string may name it.
  TextDelta push_control(std::string_view spelling) {
    if ((reasoning_ && reasoning_->in_reasoning()) || !stops_.contains(spelling)) return {};
    TextDelta delta = finish();
    stops_.push(spelling);
    return delta;
  }

  Tokenizer tokenizer_;
  bool drops_space_ = false;
  Utf8Decoder characters_;
  std::optional<ReasoningSplitter> reasoning_;
  StopStrings stops_;
};

TextStream::TextStream(const Tokenizer& tokenizer, std::span<const Token> prompt,
                       const Options& options)
    : state_(std::make_unique<State>(tokenizer, prompt, options)) {}
TextStream::TextStream(TextStream&&) noexcept = default;
TextStream& TextStream::operator=(TextStream&&) noexcept = default;
TextStream::~TextStream() = default;

TextDelta TextStream::push(Token token) { return state_->push(token); }
TextDelta TextStream::finish() { return state_->finish(); }
const std::optional<std::string>& TextStream::stop() const { return state_->stop(); }

}  // namespace quern::text
