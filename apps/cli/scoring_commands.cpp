// `quern logits` and `quern perplexity`.
#include <bit>

#include "base/output_file.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/model_argument.h"
#include "cli/signals.h"
#include "cli/text_input.h"
#include "engine/scoring.h"
#include "text/tokenizer.h"

namespace quern::cli {
namespace {

/// Version 1.0 of NumPy's format: a magic string, a length, and a padded Python dictionary.
std::string npy_header(size_t rows, int columns) {
  static_assert(std::endian::native == std::endian::little);
  constexpr std::string_view kStart("\x93NUMPY\x01\x00\x76\x00", 10);
  const std::string fields =
      fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {}), }}", rows, columns);
  return fmt::format("{}{:<{}}\n", kStart, fields, 0x76 - 1);
}

class Logits final : public Command {
 public:
  Options options() override {
    const Options own = {
        required(repeatable(Option("--tokens ID,...", "the tokens, with BOS if the model wants one",
                                   integers(tokens_, -kMaxInt)))),
        required(Option("-o, --output OUT.npy", "gets float32 logits, one row for each token",
                        store(output_))),
        Option("--chunk N", "tokens in a step (default: all)", integer(chunk_, 1, kMaxContext)),
    };
    return model_.options() + own;
  }

  ModelArgument* model() override { return &model_; }

  void run() override {
    const ModelFile file = model_.open();
    std::error_code absent;
    require(!std::filesystem::equivalent(output_, file.path, absent) &&
                std::filesystem::weakly_canonical(output_).extension() != ".gguf",
            "{} names a model; write the logits to a .npy file", quote(output_));
    const int vocabulary = models::describe(file.gguf).vocabulary();
    validate({.prompt = tokens_, .max_tokens = 0}, vocabulary, kMaxContext);
    const int chunk = chunk_ > 0 ? chunk_ : model_.load.step_tokens;
    const auto engine = file.load(logits_options(model_.load, tokens_.size(), chunk));
    LogitReader reader(*engine, tokens_);

    const std::string header = npy_header(tokens_.size(), vocabulary);
    const Reporter reporter = console_reporter();
    const DeferredStop so_that_no_part_is_left;
    OutputFile output(output_, header.size() + tokens_.size() * vocabulary * sizeof(float));
    output.write(std::as_bytes(std::span(header)));
    for (size_t row = 0; row < tokens_.size(); ++row) {
      output.write(std::as_bytes(reader.next()));
      reporter.progress("computing logits", row + 1, tokens_.size());
    }
    output.commit();
  }

 private:
  ModelArgument model_;
  std::vector<Token> tokens_;
  std::string output_;
  int chunk_ = 0;
};

std::string as_table(const Perplexity& result, int window) {
  const auto shown = [](const Estimate& estimate, int digits) {
    return fmt::format("{0:.{2}f} ± {1:.{2}f}", estimate.mean, estimate.error, digits);
  };
  std::vector<Row> rows = {
      {"scored tokens",
       fmt::format("{}, in {} windows of {}", result.scored_tokens, result.windows, window)},
      {"perplexity", shown(result.perplexity, 4)}};
  if (const auto& baseline = result.baseline) {
    rows.push_back({"baseline's perplexity", shown(baseline->perplexity, 4)});
    rows.push_back({"KL divergence", shown(baseline->kl_divergence, 6)});
    rows.push_back({"top-1 agreement", fmt::format("{:.2f}%", baseline->top1_agreement * 100)});
  }
  return format_table(rows, "<<");
}

class MeasurePerplexity final : public Command {
 public:
  Options options() override {
    const Options own = {
        Option("--against MODEL", "a baseline, for KL divergence and top-1 agreement",
               store(baseline_)),
        Option("--against-type TYPE", "as --type, for that baseline",
               type_option(baseline_type_).read),
        Option("--chunks N", "the most windows to score; each is -c tokens (default: 512) long",
               integer(most_windows_, -1)),
    };
    return model_.options() + text_.prompt_options("the text") + own;
  }

  ModelArgument* model() override { return &model_; }

  void run() override {
    require_usage(baseline_ || baseline_type_.empty(), "--against-type needs --against");
    require_usage(!baseline_ || model_.load.link == nullptr,
                  "--against does not work under mpirun");
    const ModelFile file = model_.open();
    const std::string text = text_.read();
    const text::Tokenizer tokenizer(file.gguf.metadata, console_reporter());
    std::vector<Token> tokens = tokenizer.encode(text, {});
    const LoadOptions load = perplexity_options(model_.load);
    check_perplexity_text(tokens.size(), load.context);

    std::unique_ptr<Engine> baseline;
    if (baseline_) {
      const ModelFile other = ModelFile::open(*baseline_, baseline_type_);
      require(text::Tokenizer(other.gguf.metadata).encode(text, {}) == tokens,
              "{} and {} tokenize the text differently, so they cannot be compared",
              quote(file.name), quote(other.name));
      baseline = other.load(load);
    }
    if (most_windows_ > 0) {
      tokens.resize(std::min(tokens.size(), static_cast<size_t>(most_windows_) * load.context));
    }
    const bool wants_bos = !tokenizer.encode("", {}).empty();
    const std::optional<Token> bos = wants_bos ? tokenizer.bos() : std::nullopt;
    const std::unique_ptr<Engine> engine = file.load(load);
    print(as_table(measure_perplexity(*engine, baseline.get(), tokens, bos, console_reporter()),
                   engine->context()));
  }

 private:
  ModelArgument model_;
  TextArgument text_;
  std::optional<std::string> baseline_;
  std::string baseline_type_;
  int most_windows_ = 0;
};

}  // namespace

std::unique_ptr<Command> logits_command() { return std::make_unique<Logits>(); }
std::unique_ptr<Command> perplexity_command() { return std::make_unique<MeasurePerplexity>(); }

}  // namespace quern::cli
