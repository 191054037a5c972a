#include "text/jinja/print.h"

#include <cmath>

#include "base/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"
#include "text/jinja/unicode.h"

namespace quern::jinja {
namespace {

// The request chooses the shape of its data, so brackets and quotes count as its own.
constexpr Origin kPunctuation = kFromRequest;

std::string number_text(const Value& number) {
  Sandbox::spend(4);
  if (number.is(Kind::Integer)) return std::to_string(number.integer());
  if (!number.digits().empty()) return std::string(number.digits());
  if (std::isnan(number.real())) return "nan";
  const std::string text = fmt::format("{}", number.real());
  return text.find_first_of(".ei") == std::string::npos ? text + ".0" : text;
}

// `escape` returns a character's escape, or nothing if it stands for itself.
template <typename Escape>
void write_quoted(const Text& text, char mark, Text& out, const Escape& escape) {
  out.append({&mark, 1}, kPunctuation);
  size_t plain = 0;
  for (size_t at = 0; at < text.size();) {
    const auto [code, size] = character_at(text.view(), at);
    std::string escaped;
    switch (code) {
      case '\\': escaped = "\\\\"; break;
      case '\n': escaped = "\\n"; break;
      case '\r': escaped = "\\r"; break;
      case '\t': escaped = "\\t"; break;
      default: escaped = code == char32_t(mark) ? std::string{'\\', mark} : escape(uint32_t{code});
    }
    if (!escaped.empty()) {
      out.append(text, plain, at);
      out.append(escaped, text.origins()[at]);
      plain = at + size;
    }
    at += size;
  }
  out.append(text, plain, text.size());
  out.append({&mark, 1}, kPunctuation);
}

void write_python_string(const Text& text, Text& out) {
  const auto holds = [&](char mark) { return text.view().find(mark) != std::string_view::npos; };
  write_quoted(text, holds('\'') && !holds('"') ? '"' : '\'', out, [](uint32_t code) {
    if (is_printable(code)) return std::string();
    if (code <= 0xFF) return fmt::format("\\x{:02x}", code);
    return code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
  });
}

void write_json_string(const Text& text, bool ensure_ascii, Text& out) {
  write_quoted(text, '"', out, [&](uint32_t code) -> std::string {
    if (code == '\b') return "\\b";
    if (code == '\f') return "\\f";
    if (code >= ' ' && (code < 0x7F || !ensure_ascii)) return {};
    if (code <= 0xFFFF) return fmt::format("\\u{:04x}", code);
    return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
  });
}

void write_repr(const Value& value, Text& out);

void write_collection(const Value& value, std::string_view open, std::string_view close,
                      Text& out) {
  const Collection& collection = value.collection();
  out.append(open, kPunctuation);
  for (size_t i = 0; i < collection.items.size(); ++i) {
    if (i > 0) out.append(", ", kPunctuation);
    if (!collection.keys.empty()) {
      write_repr(collection.keys[i], out);
      out.append(": ", kPunctuation);
    }
    write_repr(collection.items[i], out);
  }
  out.append(close, kPunctuation);
}

void write_repr(const Value& value, Text& out) {
  const Nested nested;
  switch (value.kind()) {
    case Kind::Undefined: return out.append("Undefined", kFromTemplate);
    case Kind::None: return out.append("None", kFromTemplate);
    case Kind::Bool: return out.append(value.truthy() ? "True" : "False", kFromTemplate);
    // Templates number their control tokens, as in '<|image_' ~ n ~ '|>'.
    case Kind::Integer:
    case Kind::Float: return out.append(number_text(value), kFromTemplate);
    case Kind::String: return write_python_string(value.text(), out);
    case Kind::List:
    case Kind::Generator: return write_collection(value, "[", "]", out);
    case Kind::Tuple:
      return write_collection(value, "(", value.items().size() == 1 ? ",)" : ")", out);
    case Kind::Dict: return write_collection(value, "{", "}", out);
    case Kind::Namespace: return write_collection(value, "<Namespace {", "}>", out);
    case Kind::Loop:
    case Kind::Function: fail("cannot print {}", value.describe());
  }
}

class JsonWriter {
 public:
  explicit JsonWriter(const JsonStyle& style) : style_(style) {}

  void write(const Value& value, int depth) {
    const Nested nested;
    if (value.is(Kind::String)) return write_json_string(value.text(), style_.ensure_ascii, out_);
    if (value.is(Kind::Dict) || value.is_list()) return write_members(value, depth);
    out_.append(scalar(value), kPunctuation);
  }

  Text take() { return std::move(out_); }

 private:
  static std::string scalar(const Value& value) {
    if (value.is(Kind::None)) return "null";
    if (value.is(Kind::Bool)) return value.truthy() ? "true" : "false";
    if (!value.is_number()) value.fail_as("what JSON can hold");
    if (std::isnan(value.real())) return "NaN";
    if (std::isinf(value.real())) return value.real() < 0 ? "-Infinity" : "Infinity";
    return number_text(value);
  }

  void write_members(const Value& value, int depth) {
    const bool object = value.is(Kind::Dict);
    Values keys = value.collection().keys;
    if (style_.sort_keys) keys = sort_by(keys, keys);
    out_.append(object ? "{" : "[", kPunctuation);
    for (size_t i = 0; i < value.items().size(); ++i) {
      if (i > 0) out_.append(style_.item_separator);
      start_line(depth + 1);
      if (object) write_key(keys[i]);
      write(object ? value.collection().get(keys[i]) : value.items()[i], depth + 1);
    }
    if (!value.items().empty()) start_line(depth);
    out_.append(object ? "}" : "]", kPunctuation);
  }

  void write_key(const Value& key) {
    write(key.is(Kind::String) ? key : Value(Text(scalar(key), kPunctuation)), 0);
    out_.append(style_.key_separator);
  }

  void start_line(int depth) {
    if (!style_.indent) return;
    out_.append("\n", kPunctuation);
    out_.append(repeat(*style_.indent, depth));
  }

  const JsonStyle& style_;
  Text out_;
};

}  // namespace

void print(const Value& value, Text& out) {
  if (value.is(Kind::String)) {
    out.append(value.text());
  } else if (value.defined()) {
    write_repr(value, out);
  }
}

Value to_string(const Value& value) {
  if (value.is(Kind::String)) return value;
  return value.defined() ? repr(value) : Text();
}

Text repr(const Value& value) {
  Text out;
  write_repr(value, out);
  return out;
}

Text to_json(const Value& value, const JsonStyle& style) {
  JsonWriter writer(style);
  writer.write(value, 0);
  return writer.take();
}

}  // namespace quern::jinja
