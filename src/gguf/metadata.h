#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace quern::gguf {

template <typename... Scalars>
using ScalarOrArray = std::variant<Scalars..., std::vector<Scalars>...>;

/// A value with the type that it has in the file, because other readers insist on types.
using Value = ScalarOrArray<uint8_t, int8_t, uint16_t, int16_t, uint32_t, int32_t, float, bool,
                            std::string, uint64_t, int64_t, double>;

/// A file's keys and values.
class Metadata {
 public:
  using Entries = std::map<std::string, Value, std::less<>>;

  void set(std::string key, Value value);
  void erase(std::string_view key);
  bool contains(std::string_view key) const { return entries_.contains(key); }
  const Entries& entries() const { return entries_; }

  /// The value of `key`, if it has one. T is bool, int, int64_t, float or std::string, or a vector
  /// of bool, int, float or std::string. An integer of any width serves where it fits, and any
  /// number as a float. A value of another kind is an error that names the key.
  template <typename T>
  std::optional<T> find(std::string_view key) const;

  /// As `find`, but a missing key is an error.
  template <typename T>
  T get(std::string_view key) const;

 private:
  Entries entries_;
};

}  // namespace quern::gguf
