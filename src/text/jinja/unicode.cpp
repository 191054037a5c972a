#include "text/jinja/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

namespace quern::jinja {
namespace {

bool in_categories(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return first <= category && category <= last;
}

bool is_cased(char32_t code) {
  return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
}

// Some small letters, such as ß, have two capitals. Case folding knows which.
std::string capitalized(char32_t code, bool all) {
  if (!is_lower(code)) return to_utf8(all ? utf8proc_toupper(code) : utf8proc_totitle(code));
  std::array<int32_t, 4> folded{};
  const auto count =
      utf8proc_decompose_char(code, folded.data(), folded.size(), UTF8PROC_CASEFOLD, nullptr);
  std::string out = to_utf8(all ? utf8proc_toupper(folded[0]) : utf8proc_totitle(folded[0]));
  for (int i = 1; i < count; ++i) out += to_utf8(all ? utf8proc_toupper(folded[i]) : folded[i]);
  return out;
}

std::string lowered(char32_t code, bool ends_word) {
  if (code == U'Σ' && ends_word) return "ς";
  if (code == U'İ') return "i\u0307";
  return to_utf8(utf8proc_tolower(code));
}

bool wants_capital(Case to, bool first, char32_t previous) {
  switch (to) {
    case Case::Lower: return false;
    case Case::Upper: return true;
    case Case::Sentence: return first;
    case Case::Title: return !is_cased(previous);
    case Case::Words:
      return is_space(previous) ||
             std::u32string_view(U"-({[<").find(previous) != std::u32string_view::npos;
  }
  return false;
}

}  // namespace

Character character_at(std::string_view text, size_t offset) {
  Sandbox::spend();
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data()) + offset;
  if (*bytes < 0x80) return {*bytes, 1};
  int32_t code = 0;
  const auto size = utf8proc_iterate(bytes, std::min<size_t>(text.size() - offset, 4), &code);
  if (size < 0) return {U'\uFFFD', 1};
  return {static_cast<char32_t>(code), static_cast<size_t>(size)};
}

Character character_before(std::string_view text, size_t offset) {
  for (size_t size = 1; size <= std::min<size_t>(offset, 4); ++size) {
    if ((text[offset - size] & 0xC0) == 0x80) continue;
    const Character found = character_at(text, offset - size);
    if (found.size == size) return found;
    break;
  }
  Sandbox::spend();
  return {U'\uFFFD', 1};
}

int64_t count_characters(std::string_view text) {
  int64_t count = 0;
  for (size_t at = 0; at < text.size(); at += character_at(text, at).size) ++count;
  return count;
}

size_t offset_of(std::string_view text, int64_t index) {
  size_t at = index < 0 ? text.size() : 0;
  for (; index < 0 && at > 0; ++index) at -= character_before(text, at).size;
  for (; index > 0 && at < text.size(); --index) at += character_at(text, at).size;
  return at;
}

std::string to_utf8(char32_t code) {
  std::array<uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(code, bytes.data())};
}

bool is_space(char32_t code) {
  return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= 0x1F) || code == 0x85 ||
         in_categories(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_letter(char32_t code) {
  return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool is_digit(char32_t code) { return utf8proc_category(code) == UTF8PROC_CATEGORY_ND; }
bool is_lower(char32_t code) { return utf8proc_category(code) == UTF8PROC_CATEGORY_LL; }
bool is_upper(char32_t code) { return utf8proc_category(code) == UTF8PROC_CATEGORY_LU; }

bool is_printable(char32_t code) {
  return code == ' ' || in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

Text change_case(const Text& text, Case to) {
  Text out;
  char32_t previous = ' ';
  for (size_t at = 0; at < text.size();) {
    const auto [code, size] = character_at(text.view(), at);
    const bool ends_word =
        is_cased(previous) &&
        (at + size == text.size() || !is_cased(character_at(text.view(), at + size).code));
    out.append(wants_capital(to, at == 0, previous) ? capitalized(code, to == Case::Upper)
                                                    : lowered(code, ends_word),
               text.origins()[at]);
    previous = code;
    at += size;
  }
  return out;
}

}  // namespace quern::jinja
