#include "gguf/metadata.h"

#include <concepts>
#include <utility>

#include "base/error.h"
#include "base/report.h"

namespace quern::gguf {
namespace {

template <typename T>
concept Integer = std::integral<T> && !std::same_as<T, bool>;

template <typename T>
concept Array = std::same_as<T, std::vector<typename T::value_type>>;

template <typename T>
std::string kind() {
  if constexpr (Array<T>) return "an array, each item " + kind<typename T::value_type>();
  if constexpr (std::same_as<T, bool>) return "a boolean";
  if constexpr (Integer<T>) return "an integer";
  return std::floating_point<T> ? "a number" : "a string";
}

template <typename To, typename From>
To convert(std::string_view key, const From& value) {
  if constexpr (std::same_as<To, From>) {
    return value;
  } else if constexpr (Integer<To> && Integer<From>) {
    if (!std::in_range<To>(value)) fail("metadata {} is out of range: {}", quote(key), value);
    return static_cast<To>(value);
  } else if constexpr (std::floating_point<To> && (Integer<From> || std::floating_point<From>)) {
    return static_cast<To>(value);
  } else if constexpr (Array<To> && Array<From>) {
    To items;
    items.reserve(value.size());
    for (const auto& item : value) {
      items.push_back(convert<typename To::value_type, typename From::value_type>(key, item));
    }
    return items;
  } else {
    fail("metadata {} holds {} where {} belongs", quote(key), kind<From>(), kind<To>());
  }
}

}  // namespace

void Metadata::set(std::string key, Value value) {
  entries_.insert_or_assign(std::move(key), std::move(value));
}

void Metadata::erase(std::string_view key) { entries_.erase(std::string(key)); }

template <typename T>
std::optional<T> Metadata::find(std::string_view key) const {
  const auto entry = entries_.find(key);
  if (entry == entries_.end()) return std::nullopt;
  return std::visit([&](const auto& value) { return convert<T>(key, value); }, entry->second);
}

template <typename T>
T Metadata::get(std::string_view key) const {
  std::optional<T> value = find<T>(key);
  if (!value) fail("metadata {} is missing", quote(key));
  return *std::move(value);
}

#define QUERN_READABLE(T)                                              \
  template std::optional<T> Metadata::find<T>(std::string_view) const; \
  template T Metadata::get<T>(std::string_view) const

QUERN_READABLE(bool);
QUERN_READABLE(int);
QUERN_READABLE(int64_t);
QUERN_READABLE(float);
QUERN_READABLE(std::string);
QUERN_READABLE(std::vector<bool>);
QUERN_READABLE(std::vector<int>);
QUERN_READABLE(std::vector<float>);
QUERN_READABLE(std::vector<std::string>);

}  // namespace quern::gguf
