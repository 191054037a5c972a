#include "cli/answerer.h"

#include <charconv>

#include "cli/console.h"
#include "cli/signals.h"

namespace quern::cli {
namespace {

std::optional<uint64_t> parse_seed(const std::string& text) {
  if (text == "-1") return std::nullopt;
  uint64_t seed = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seed);
  require_usage(error == std::errc() && *end == '\0', "{} is not a whole number of 64 bits",
                quote(text));
  return seed;
}

/// Reads a setting of the sampler, and has the engine check its range at once.
template <typename Member, typename Parse>
Reader setting(Steering& steering, Member member, Parse parse) {
  return [&steering, member, parse](const std::string& text) {
    steering.changes.emplace_back(
        [member, value = parse(text)](Sampler& sampler) { sampler.*member = value; });
    Sampler trial;
    steering.changes.back()(trial);
    try {
      validate(trial);
    } catch (const Error& error) {
      throw UsageError(error.what());
    }
  };
}

/// As in llama.cpp, a negative count stands for no limit.
auto count_or(int unlimited) {
  return [unlimited](const std::string& text) {
    const int count = parse_integer(text, -2);
    return count < 0 ? unlimited : count;
  };
}

std::string timings(const Answer& answer, bool random) {
  const auto rate = [](int64_t tokens, double seconds) {
    return tokens > 0 && seconds > 0 ? fmt::format(" at {:.1f}/s", tokens / seconds) : "";
  };
  std::string line = fmt::format("prompt {} tokens", answer.prompt_tokens);
  if (answer.cached_tokens > 0) line += fmt::format(" ({} cached)", answer.cached_tokens);
  if (!answer.tokens.empty()) {
    line += rate(answer.prompt_tokens - answer.cached_tokens, answer.prompt_seconds);
  }
  line += fmt::format(", answer {} tokens{}", answer.tokens.size(),
                      rate(std::ssize(answer.tokens) - 1, answer.answer_seconds));
  if (random) line += fmt::format(", seed {}", answer.seed);
  if (answer.finish == Finish::TokenLimit) line += ", cut off by -n";
  if (answer.finish == Finish::Cancelled) line += ", stopped";
  return line;
}

}  // namespace

Options Steering::options() {
  const auto number = [this](float Sampler::* member) {
    return setting(*this, member, parse_number);
  };
  const Reader add_stop = [this](const std::string& stop) {
    require_usage(!stop.empty(), "a stop string cannot be empty");
    generation.stream.stops.push_back(stop);
  };
  return {
      Option("-n, --n-predict, --predict N", "the most tokens in an answer (default: no limit)",
             [this](const std::string& text) { generation.max_tokens = count_or(kNoLimit)(text); }),
      Option("-s, --seed N", "(default: a random one)",
             [this](const std::string& text) { generation.seed = parse_seed(text); }),
      Option("--temp, --temperature T", "0 always takes the best token; `inspect` shows defaults",
             number(&Sampler::temperature)),
      Option("--top-k N", "choose among the N best; 0 for all",
             setting(*this, &Sampler::top_k, count_or(0))),
      Option("--top-p P", "choose among the fewest best that add up to P", number(&Sampler::top_p)),
      Option("--min-p P", "choose among those P times as likely as the best",
             number(&Sampler::min_p)),
      Option("--repeat-penalty X", "divides a recent token's logit; 1 for none",
             number(&Sampler::repeat_penalty)),
      Option("--presence-penalty X", "is taken off a recent token's logit",
             number(&Sampler::presence_penalty)),
      Option("--frequency-penalty X", "is taken off for each time that it came",
             number(&Sampler::frequency_penalty)),
      Option("--repeat-last-n N", "the tokens that count as recent",
             setting(*this, &Sampler::penalty_window, count_or(kMaxRecentTokens))),
      repeatable(Option("-r, --stop, --reverse-prompt TEXT",
                        "ends the answer before it; may be repeated", add_stop)),
  };
}

Answerer::Answerer(std::unique_ptr<Engine> engine, const text::Tokenizer& tokenizer,
                   const Steering& steering)
    : engine_(std::move(engine)), generator_(*engine_, tokenizer), options_(steering.generation) {
  options_.sampler = engine_->default_sampler();
  for (const auto& change : steering.changes) change(*options_.sampler);
  options_.cancelled = stop_requested;
  options_.on_text = [this](const text::TextDelta& delta) { show(delta); };
}

Answer Answerer::answer(std::span<const Token> prompt) {
  const auto note_below = [this](std::string_view line) {
    end_line();
    note(line);
  };
  try {
    Answer answer =
        generator_.generate(prompt, options_, {.note = note_below, .progress = show_progress});
    note_below(timings(answer, options_.sampler->temperature > 0));
    return answer;
  } catch (const Error&) {
    end_line();
    throw;
  }
}

void Answerer::show(const text::TextDelta& delta) {
  if (!delta.reasoning.empty()) {
    print_aside((showing_ == Showing::Nothing ? "(thinking)\n" : "") + delta.reasoning);
    showing_ = Showing::Reasoning;
  }
  if (!delta.content.empty()) {
    if (showing_ == Showing::Reasoning) end_line();
    print(delta.content);
    showing_ = Showing::Content;
  }
}

void Answerer::end_line() {
  const Showing shown = std::exchange(showing_, Showing::Nothing);
  if (shown == Showing::Reasoning) print_aside("\n(end of thinking)\n");
  if (shown == Showing::Content) print("\n");
}

}  // namespace quern::cli
