#include "hub/settings.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/report.h"
#include "base/source.h"

namespace quern::hub {
namespace {

using nlohmann::json;

// A parsed value takes up to 50 times the bytes of its text.
constexpr int64_t kMaxValues = 1 << 20;

json parse(std::string_view text, std::string_view name, int scale) {
  const auto opens_value = [](char c) { return c == ',' || c == ':' || c == '[' || c == '{'; };
  require(std::ranges::count_if(text, opens_value) <= kMaxValues * scale,
          "{} has more than the limit of {} keys and values", name, kMaxValues * scale);
  try {
    return json::parse(text);
  } catch (const json::exception& error) {
    const std::string_view reason = error.what();
    fail("{} is not valid JSON: {}", name, quote(reason.substr(reason.find("] ") + 2)));
  }
}

}  // namespace

Settings::Settings(std::string_view text, std::string name, int scale)
    : object_(std::make_shared<json>(parse(text, name, scale))), name_(std::move(name)) {
  require(object_->is_object(), "{} is not a JSON object", name_);
}

Settings Settings::load(const std::filesystem::path& path, int scale) {
  return {read_file(path, kMaxBytes * scale), path.filename(), scale};
}

std::vector<std::string> Settings::keys() const {
  std::vector<std::string> keys;
  for (const auto& entry : object_->items()) keys.push_back(entry.key());
  return keys;
}

bool Settings::mentions(std::string_view key) const { return object_->contains(key); }

bool Settings::has(std::string_view key) const {
  return mentions(key) && !object_->at(key).is_null();
}

template <typename T>
T Settings::convert(std::string_view key, const json& value) const {
  if constexpr (std::is_same_v<T, bool>) {
    if (!value.is_boolean()) refuse(key, "must be true or false");
    return value.get<bool>();
  } else if constexpr (std::is_arithmetic_v<T>) {
    if (!value.is_number()) refuse(key, "must be a number");
    const auto number = value.get<double>();
    if (std::is_integral_v<T> && (number != std::floor(number) || std::abs(number) >= 0x1p53)) {
      refuse(key, "must be a whole number below 2^53");
    }
    return static_cast<T>(number);
  } else if constexpr (std::is_same_v<T, std::string>) {
    if (!value.is_string()) refuse(key, "must be a string");
    return value.get<std::string>();
  } else if constexpr (std::is_same_v<T, Settings>) {
    if (!value.is_object()) refuse(key, "must be an object");
    return {std::shared_ptr<const json>(object_, &value), name_ + ": " + quote(key)};
  } else {
    if (!value.is_array()) refuse(key, "must be a list");
    T items;
    for (const json& item : value) items.push_back(convert<typename T::value_type>(key, item));
    return items;
  }
}

template <typename T>
std::optional<T> Settings::find(std::string_view key) const {
  return has(key) ? std::optional(convert<T>(key, object_->at(key))) : std::nullopt;
}

template std::optional<bool> Settings::find(std::string_view) const;
template std::optional<int64_t> Settings::find(std::string_view) const;
template std::optional<double> Settings::find(std::string_view) const;
template std::optional<std::string> Settings::find(std::string_view) const;
template std::optional<Settings> Settings::find(std::string_view) const;
template std::optional<std::vector<int64_t>> Settings::find(std::string_view) const;
template std::optional<std::vector<std::string>> Settings::find(std::string_view) const;
template std::optional<std::vector<Settings>> Settings::find(std::string_view) const;
template std::optional<std::vector<std::vector<std::string>>> Settings::find(
    std::string_view) const;

uint32_t Settings::count(std::string_view key, std::optional<int64_t> otherwise,
                         int64_t limit) const {
  const int64_t value = otherwise && !has(key) ? *otherwise : get<int64_t>(key);
  if (value < 1 || value > limit) refuse(key, fmt::format("is {}, not 1 to {}", value, limit));
  return value;
}

double Settings::positive(std::string_view key, std::optional<double> otherwise) const {
  const double value = otherwise && !has(key) ? *otherwise : get<double>(key);
  if (value < FLT_MIN || value > FLT_MAX) {
    refuse(key, fmt::format("is {}, not a positive number of float's range", value));
  }
  return value;
}

void Settings::refuse(std::string_view key, std::string_view why) const {
  fail("{}: {} {}", name_, quote(key), why);
}

}  // namespace quern::hub
