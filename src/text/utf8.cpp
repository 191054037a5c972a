#include "text/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

namespace quern::text {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

/// Whether `next` can follow the first bytes of a character (Unicode's table 3-7). utf8proc cannot
/// tell an unfinished character from an ill-formed one.
bool continues(std::string_view begun, uint8_t next) {
  const uint8_t lead = begun.size() == 1 ? begun[0] : 0;
  const uint8_t lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const uint8_t highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  return next >= lowest && next <= highest;
}

int32_t first_character(std::string_view text) {
  int32_t character = 0;
  utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), text.size(), &character);
  return character;
}

bool is_white_space(int32_t character) {
  const utf8proc_category_t category = utf8proc_category(character);
  return (character >= '\t' && character <= '\r') || character == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

int combining_class(int32_t character) { return utf8proc_get_property(character)->combining_class; }

/// Form D. utf8proc's own sorts combining marks in quadratic time.
std::vector<int32_t> decompose(std::string_view text) {
  std::vector<int32_t> characters;
  for (; !text.empty(); text.remove_prefix(character_size(text[0]))) {
    std::array<int32_t, 8> parts{};
    const auto count = utf8proc_decompose_char(first_character(text), parts.data(), parts.size(),
                                               UTF8PROC_DECOMPOSE, nullptr);
    characters.insert(characters.end(), parts.begin(), parts.begin() + count);
  }
  for (auto marks = characters.begin(); marks != characters.end();) {
    const auto end = std::find_if_not(marks, characters.end(), combining_class);
    std::multimap<int, int32_t> by_class;  // Keeps the order within a class.
    for (const int32_t mark : std::span(marks, end)) by_class.emplace(combining_class(mark), mark);
    for (const auto& entry : by_class) *marks++ = entry.second;
    marks = std::find_if(end, characters.end(), combining_class);
  }
  return characters;
}

}  // namespace

std::string Utf8Decoder::push(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  for (const uint8_t byte : bytes) {
    if (!held_.empty() && !continues(held_, byte)) text += finish();
    if (byte < 0x80) {
      text += static_cast<char>(byte);
    } else if (held_.empty() && (byte < 0xC2 || byte > 0xF4)) {
      text += kReplacement;
    } else {
      held_ += static_cast<char>(byte);
      if (held_.size() == character_size(held_[0])) text += std::exchange(held_, {});
    }
  }
  return text;
}

std::string Utf8Decoder::finish() {
  return std::string(std::exchange(held_, {}).empty() ? "" : kReplacement);
}

std::string to_valid_utf8(std::string_view bytes) {
  Utf8Decoder decoder;
  std::string text = decoder.push(bytes);
  text += decoder.finish();
  return text;
}

std::string to_nfc(std::string_view text) {
  // Nothing below U+0300 changes or combines.
  if (std::ranges::all_of(text, [](uint8_t byte) { return byte < 0xCC; })) return std::string(text);
  std::vector<int32_t> characters = decompose(text);
  std::string normal;
  for (auto begin = characters.begin(); begin != characters.end();) {
    // U+11A7 combines with nothing, but utf8proc 2.8 drops it after a Hangul syllable.
    const auto end = std::find(begin + 1, characters.end(), 0x11A7);
    const auto count = utf8proc_normalize_utf32(
        &*begin, end - begin, static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE));
    for (auto character = begin; character != begin + count; ++character) {
      std::array<uint8_t, 4> bytes{};
      const auto size = utf8proc_encode_char(*character, bytes.data());
      normal.append(reinterpret_cast<const char*>(bytes.data()), size);
    }
    begin = end;
  }
  return normal;
}

std::string_view trim_start(std::string_view text) {
  while (!text.empty() && is_white_space(first_character(text))) {
    text.remove_prefix(character_size(text[0]));
  }
  return text;
}

std::string_view trim_end(std::string_view text) {
  while (!text.empty()) {
    size_t last = text.size() - 1;
    while (last > 0 && (text[last] & 0xC0) == 0x80) --last;
    if (!is_white_space(first_character(text.substr(last)))) break;
    text = text.substr(0, last);
  }
  return text;
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string replaced;
  for (size_t found = text.find(from); found != text.npos; found = text.find(from)) {
    replaced.append(text.substr(0, found)).append(to);
    text.remove_prefix(found + from.size());
  }
  replaced += text;
  return replaced;
}

}  // namespace quern::text
