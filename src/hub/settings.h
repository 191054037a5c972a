#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace quern::hub {

/// A JSON object from a checkpoint, read by key. Errors name the file and the key.
class Settings {
 public:
  static constexpr uint64_t kMaxBytes = 16 << 20;

  /// `scale` multiplies the limits on size, for a file that holds a whole vocabulary.
  Settings(std::string_view text, std::string name, int scale = 1);
  static Settings load(const std::filesystem::path& path, int scale = 1);

  std::vector<std::string> keys() const;
  /// True also if the value is null.
  bool mentions(std::string_view key) const;
  /// True if the value is neither missing nor null.
  bool has(std::string_view key) const;

  /// The value, unless it is missing or null. T is bool, int64_t, double, std::string, Settings, or
  /// a vector of int64_t, std::string, Settings or vectors of std::string.
  template <typename T>
  std::optional<T> find(std::string_view key) const;

  template <typename T>
  T get(std::string_view key) const {
    std::optional<T> value = find<T>(key);
    if (!value) refuse(key, "is missing");
    return *std::move(value);
  }

  /// Whether the value is a T, for keys that files write in more than one way.
  template <typename T>
  bool holds(std::string_view key) const {
    try {
      return find<T>(key).has_value();
    } catch (const Error&) {
      return false;
    }
  }

  /// A whole number from 1 to `limit`.
  uint32_t count(std::string_view key, std::optional<int64_t> otherwise = {},
                 int64_t limit = INT32_MAX) const;
  /// A number above 0 that a float can hold.
  double positive(std::string_view key, std::optional<double> otherwise = {}) const;

  [[noreturn]] void refuse(std::string_view key, std::string_view why) const;

 private:
  Settings(std::shared_ptr<const nlohmann::json> object, std::string name)
      : object_(std::move(object)), name_(std::move(name)) {}

  template <typename T>
  T convert(std::string_view key, const nlohmann::json& value) const;

  std::shared_ptr<const nlohmann::json> object_;
  std::string name_;
};

}  // namespace quern::hub
