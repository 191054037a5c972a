#pragma once

#include <string>
#include <string_view>

#include "text/jinja/sandbox.h"

namespace quern::jinja {

/// Who wrote a byte. Callers may tell the parts of a request apart by further values.
using Origin = char;
constexpr Origin kFromTemplate = 0;
constexpr Origin kFromRequest = 1;

/// UTF-8 text that knows the origin of each of its bytes.
class Text {
 public:
  Text() = default;
  Text(std::string_view bytes, Origin origin) : bytes_(bytes), origins_(bytes.size(), origin) {}

  std::string_view view() const { return bytes_; }
  std::string_view origins() const { return origins_; }
  size_t size() const { return bytes_.size(); }
  bool empty() const { return bytes_.empty(); }

  /// The template, if it wrote all of the text, or else the request.
  Origin origin() const {
    return origins_.find_first_not_of(kFromTemplate) == Bytes::npos ? kFromTemplate : kFromRequest;
  }

  void append(std::string_view bytes, Origin origin) {
    bytes_.append(bytes);
    origins_.append(bytes.size(), origin);
  }
  void append(const Text& other, size_t begin, size_t end) {
    bytes_.append(other.bytes_, begin, end - begin);
    origins_.append(other.origins_, begin, end - begin);
  }
  void append(const Text& other) { append(other, 0, other.size()); }

  Text slice(size_t begin, size_t end) const {
    Text part;
    part.append(*this, begin, end);
    return part;
  }

 private:
  using Bytes = std::basic_string<char, std::char_traits<char>, Metered<char>>;

  Bytes bytes_;
  Bytes origins_;
};

}  // namespace quern::jinja
