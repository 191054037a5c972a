#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cli/model_argument.h"
#include "engine/generator.h"

namespace quern::cli {

/// The options that steer generation.
struct Steering {
  Options options();

  GenerateOptions generation;
  /// Applied to the model's own settings, which are known only once it is open.
  std::vector<std::function<void(Sampler&)>> changes;
};

/// A loaded model that prints its answers as they come: content on standard output, and reasoning
/// and timings on standard error.
class Answerer {
 public:
  /// `tokenizer` must outlive it.
  Answerer(std::unique_ptr<Engine> engine, const text::Tokenizer& tokenizer,
           const Steering& steering);

  int context() const { return engine_->context(); }

  /// Under a `DeferredStop`, a request to stop ends the answer.
  Answer answer(std::span<const Token> prompt);

 private:
  void show(const text::TextDelta& delta);
  void end_line();

  std::unique_ptr<Engine> engine_;
  Generator generator_;
  GenerateOptions options_;
  enum class Showing : uint8_t { Nothing, Reasoning, Content } showing_ = Showing::Nothing;
};

}  // namespace quern::cli
