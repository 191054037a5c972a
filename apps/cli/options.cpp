#include "cli/options.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <sstream>

#include "base/letters.h"
#include "base/report.h"
#include "cli/console.h"

namespace quern::cli {
namespace {

std::string_view trim(std::string_view text, std::string_view unwanted) {
  text.remove_prefix(std::min(text.find_first_not_of(unwanted), text.size()));
  return text.substr(0, text.find_last_not_of(unwanted) + 1);
}

}  // namespace

Option::Option(std::string spelling, std::string help, Reader read)
    : spelling(std::move(spelling)), help(std::move(help)), read(std::move(read)) {
  std::istringstream words(this->spelling);
  for (std::string word; words >> word;) {
    if (names.empty() || word.starts_with('-')) names.emplace_back(trim(word, ","));
  }
}

Option required(Option option) {
  option.required = true;
  return option;
}

Option repeatable(Option option) {
  option.repeatable = true;
  return option;
}

Options operator+(Options first, const Options& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

int parse_integer(std::string_view text, int least, int most) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool whole = error == std::errc() && end == text.data() + text.size();
  require_usage(whole && value >= least && value <= most, "{} is not a whole number from {} to {}",
                quote(text), least, most);
  return value;
}

float parse_number(const std::string& text) {
  char* end = nullptr;
  const float value = std::strtof(text.c_str(), &end);
  require_usage(!text.empty() && *end == '\0' && std::isfinite(value),
                "{} is not a number such as 0.7", quote(text));
  return value;
}

uint64_t parse_size(const std::string& text) {
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const std::string number = text.substr(0, digits);
  const std::string unit =
      lower_case(text.substr(std::min(text.find_first_not_of(' ', digits), text.size())));
  const size_t power = unit.empty() ? 0 : std::string_view("kmgt").find(unit[0]) + 1;
  const std::string rest = unit.substr(power > 0 ? 1 : 0);
  char* end = nullptr;
  const double bytes =
      std::strtod(number.c_str(), &end) * std::pow(rest == "b" ? 1000 : 1024, power);
  require_usage(*end == '\0' && (rest.empty() || rest == "b" || (rest == "ib" && power > 0)) &&
                    bytes >= 1 && bytes < 0x1p60,
                "{} is not a size, such as 8G or 512M", quote(text));
  return static_cast<uint64_t>(bytes);
}

std::string parse_choice(std::string_view text, const std::vector<std::string>& choices) {
  std::string word = lower_case(text);
  require_usage(std::ranges::count(choices, word) > 0, "{} is not one of {}", quote(text),
                fmt::format("{}", fmt::join(choices, ", ")));
  return word;
}

Reader integer(int& target, int least, int most) {
  return [=, &target](const std::string& value) { target = parse_integer(value, least, most); };
}

Reader integers(std::vector<int>& target, int least, int most) {
  return [=, &target](const std::string& value) {
    const std::string_view list = trim(value, "[] \t\r\n");
    for (size_t start = 0, end = 0; start <= list.size(); start = end + 1) {
      end = std::min(list.find(',', start), list.size());
      target.push_back(parse_integer(trim(list.substr(start, end - start), " "), least, most));
    }
  };
}

Reader choice(std::string& target, std::vector<std::string> choices) {
  return [&target, choices = std::move(choices)](const std::string& value) {
    target = parse_choice(value, choices);
  };
}

Reader assign(bool& target, bool value) {
  return [&target, value](const std::string&) { target = value; };
}

Option without_effect(const std::string& spelling, const std::string& reason) {
  const std::string name = spelling.substr(0, spelling.find_first_of(", "));
  const std::string line = fmt::format("{} has no effect: {}", name, reason);
  return {spelling, "", [line](const std::string&) { note(line); }};
}

}  // namespace quern::cli
