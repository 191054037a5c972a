#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace quern::jinja {

struct Lexeme {
  enum class Type : uint8_t {
    Text,
    Symbol,  ///< an operator, a bracket, or the start or end of a tag, such as "{%" and "}}"
    Name,
    String,
    Number,
    End,
  };

  Type type;
  int line;
  std::string spelling;  ///< of a text or a string: its contents
  Value number;
};

/// Cuts a template into lexemes, the last of which is `End`. Comments go, and white space around
/// tags goes as `trim_blocks`, `lstrip_blocks` and the tags' own signs say.
std::vector<Lexeme> lex(std::string_view source);

}  // namespace quern::jinja
