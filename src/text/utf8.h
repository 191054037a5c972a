#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace quern::text {

/// Makes whole UTF-8 of bytes that arrive in parts. Each ill-formed stretch becomes one U+FFFD, by
/// Unicode's rule of maximal subparts, wherever the parts were cut.
class Utf8Decoder {
 public:
  /// The characters that are now complete.
  std::string push(std::string_view bytes);
  /// U+FFFD if a character was left unfinished.
  std::string finish();

 private:
  std::string held_;
};

/// `bytes` with U+FFFD for what is not UTF-8.
std::string to_valid_utf8(std::string_view bytes);

/// The length of the character that starts with `lead`, in valid text.
constexpr size_t character_size(char lead) {
  const auto byte = static_cast<unsigned char>(lead);
  return 1 + (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0);
}

/// Valid text in Unicode's normalization form C.
std::string to_nfc(std::string_view text);

/// Valid text without the Unicode white space at one end.
std::string_view trim_start(std::string_view text);
std::string_view trim_end(std::string_view text);

/// `text` with `to` in the place of each `from`, which is not empty.
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

}  // namespace quern::text
