// The functions that Jinja and transformers give every template.
#include <ctime>

#include "base/error.h"
#include "base/report.h"
#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/print.h"

namespace quern::jinja {
namespace {

constexpr size_t kMaxRange = 100'000;

Value range(const Value&, const Arguments& arguments) {
  const auto [first, second, third] = arguments.bind("start", "stop", "step");
  const int64_t stop = (second.defined() ? second : first).integer();
  const int64_t step = third.integer_or(1);
  require(step != 0, "a range's step cannot be zero");
  Values numbers;
  for (int64_t at = second.defined() ? first.integer() : 0; step > 0 ? at < stop : at > stop;) {
    require(numbers.size() < kMaxRange, "a range is longer than the limit of {}", kMaxRange);
    numbers.emplace_back(at);
    if (__builtin_add_overflow(at, step, &at)) break;
  }
  return Value(Kind::List, std::move(numbers));
}

template <Kind Made>
Value make_mapping(const Value&, const Arguments& arguments) {
  Value made(Made);
  for (const Value& entries : arguments.positional) update(made, entries);
  update(made, arguments.named);
  return made;
}

Value raise_exception(const Value&, const Arguments& arguments) {
  fail("the template says {}", quote(to_string(arguments.single("message")).view()));
}

Value strftime_now(const Value&, const Arguments& arguments) {
  const Value format = arguments.single("format");
  Sandbox::spend(64 + std::ssize(format.view()));
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 1024> date{};
  const size_t size =
      std::strftime(date.data(), date.size(), std::string(format.view()).c_str(), &local);
  require(size > 0 || format.view().empty(), "a date is longer than {} bytes", date.size() - 1);
  return Text({date.data(), size}, format.text().origin());
}

constexpr auto kGlobals = std::to_array<Builtin>({
    {"range", range},
    {"dict", make_mapping<Kind::Dict>},
    {"namespace", make_mapping<Kind::Namespace>},
    {"raise_exception", raise_exception},
    {"strftime_now", strftime_now},
});

}  // namespace

const Builtin* find_global(std::string_view name) { return find_builtin(kGlobals, name); }

}  // namespace quern::jinja
