#include "engine/sizing.h"

#include <algorithm>

#include "base/error.h"
#include "engine/request.h"

namespace quern {
namespace {

constexpr int64_t kLogitBytes = 128 << 20;
/// Memory shortage cuts the default context no further than this: less would be of little use.
constexpr int kSmallestCut = 2048;

void check_options(const LoadOptions& options) {
  const int context = std::max(options.context, options.longest);
  require(options.context >= 0 && options.longest >= 0 && context <= kMaxContext,
          "a context of {} tokens is out of range; the limit is {}",
          options.context < 0 ? options.context : context, kMaxContext);
  require(options.sequences >= 1 && options.sequences <= kMaxSequences,
          "cannot run {} sequences at once; the limit is {}", options.sequences, kMaxSequences);
  require(options.step_tokens >= 0, "a step cannot have {} tokens", options.step_tokens);
}

Sizing sizes_for(const models::Model& model, const LoadOptions& options, int best_step_tokens,
                 int context) {
  int64_t tokens = std::max(best_step_tokens, options.sequences);
  if (options.all_logits)
    tokens = std::max<int64_t>(kLogitBytes / sizeof(float) / model.vocabulary(), 1);
  if (options.step_tokens > 0) tokens = options.step_tokens;
  tokens = std::min(tokens, int64_t{context} * options.sequences);
  const Capacity capacity = {
      .tokens = static_cast<int>(tokens),
      .outputs = options.all_logits ? static_cast<int>(tokens) : options.sequences,
      .spans = options.sequences,
      .pages = ceil_div(context, kPageTokens) * options.sequences,
      .key_format = options.key_format,
      .value_format = options.value_format};
  check_capacity(model.plan, capacity);

  MemoryNeed memory = {.cache = static_cast<uint64_t>(page_bytes(model.plan, capacity)) *
                                capacity.pages};
  for (const Tensor& weight : model.plan.weights) memory.weights += weight.bytes();
  for (const Value& buffer : assign_buffers(model.plan).buffers) {
    const int rows = buffer.rows == Value::Rows::Tokens ? capacity.tokens : capacity.outputs;
    memory.buffers += sizeof(float) * rows * buffer.width;
  }
  if (options.all_logits) memory.buffers += sizeof(float) * tokens * model.vocabulary();
  return {context, capacity, memory};
}

/// The model's own context, within the default limit and seven eighths of the memory.
int default_context(const models::Model& model, const LoadOptions& options, int best_step_tokens,
                    uint64_t memory, const Reporter& reporter) {
  const int wanted = std::min(model.trained_context, kDefaultContextLimit);
  const Sizing full = sizes_for(model, options, best_step_tokens, wanted);
  const uint64_t budget = memory / 8 * 7;
  const uint64_t spare = budget - std::min(budget, full.memory.weights + full.memory.buffers);
  const uint64_t pages = spare / (page_bytes(model.plan, full.capacity) * options.sequences);
  const int context =
      std::min<uint64_t>(wanted, std::max<uint64_t>(pages * kPageTokens, kSmallestCut));
  if (context < model.trained_context) {
    reporter.note(fmt::format("the context is {} of the model's {} tokens{}; -c sets another",
                              context, model.trained_context,
                              context < wanted ? ", to fit in memory" : ""));
  }
  return context;
}

}  // namespace

Sizing choose_sizes(const models::Model& model, const LoadOptions& options, int best_step_tokens,
                    uint64_t memory, const Reporter& reporter) {
  check_options(options);
  int context = options.context;
  if (options.longest > 0) {
    check_fits(options.longest, context > 0 ? context : model.trained_context);
    context = options.longest;
  }
  if (context == 0) context = default_context(model, options, best_step_tokens, memory, reporter);
  if (context > model.trained_context) {
    reporter.note(fmt::format(
        "the context of {} tokens is beyond the {} that the model was trained for; expect worse "
        "answers past that point",
        context, model.trained_context));
  }
  return sizes_for(model, options, best_step_tokens, context);
}

void check_memory(const Sizing& sizing, const Room& room) {
  const uint64_t memory = room.bytes;
  const MemoryNeed& need = sizing.memory;
  if (need.total() <= memory) return;
  fail("the model needs {} ({} of weights, {} of cache, {} of buffers), but {} holds {}; {}",
       format_bytes(need.total()), format_bytes(need.weights), format_bytes(need.cache),
       format_bytes(need.buffers), room.name, format_bytes(memory),
       need.weights > memory       ? room.cure
       : need.buffers > need.cache ? "feed fewer tokens a step"
                                   : "lower the context with -c");
}

}  // namespace quern
