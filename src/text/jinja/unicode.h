// Characters, as Python counts and classifies them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "text/jinja/text.h"

namespace quern::jinja {

struct Character {
  char32_t code;
  size_t size;  ///< in bytes
};

/// The character that starts, or ends, at a byte offset. A byte that is not UTF-8 is one U+FFFD.
Character character_at(std::string_view text, size_t offset);
Character character_before(std::string_view text, size_t offset);

int64_t count_characters(std::string_view text);

/// The byte offset of a character, counted from the end if negative, and kept within the text.
size_t offset_of(std::string_view text, int64_t index);

std::string to_utf8(char32_t code);

bool is_space(char32_t code);
bool is_letter(char32_t code);
bool is_digit(char32_t code);
bool is_lower(char32_t code);
bool is_upper(char32_t code);
bool is_printable(char32_t code);

enum class Case {
  Lower,
  Upper,
  Sentence,  ///< a capital at the start
  Title,     ///< a capital after whatever is not a letter, as in Python
  Words,     ///< a capital after a space, hyphen or opening bracket, as in Jinja's `title`
};

Text change_case(const Text& text, Case to);

}  // namespace quern::jinja
