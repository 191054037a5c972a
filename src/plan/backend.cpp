#include "plan/backend.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace quern {
namespace {

/// Checks the entries of `table` that hold positions `first` to `end`.
void check_pages(std::span<const int32_t> table, int64_t first, int64_t end, int entries) {
  const int64_t pages = ceil_div(end, kPageTokens);
  require(pages <= table.size(), "a span needs {} pages and has {}", pages, table.size());
  for (const int32_t page : table.first(pages).subspan(first / kPageTokens)) {
    require(page >= 0 && page < entries, "page {} is outside the cache", page);
  }
}

void check_spans(const Plan& plan, const Capacity& capacity, const Step& step) {
  const bool keeps_all = entry_bytes(plan, capacity, Pool::Full) > 0;
  const int window = widest_window(plan);
  int64_t tokens = 0;
  for (const Span& span : step.spans) {
    require(span.tokens > 0 && span.first_position >= 0, "a span has {} tokens from position {}",
            span.tokens, span.first_position);
    tokens += span.tokens;
    const int64_t end = int64_t{span.first_position} + span.tokens;
    if (keeps_all) check_pages(span.pages, 0, end, capacity.pages);
    if (window > 0) {
      const int first = std::max(0, span.first_position - window + 1);
      check_pages(span.window_pages, first, end, capacity.window_pages);
    }
    if (plan.states.empty()) continue;
    require(span.slot >= 0 && span.slot < capacity.slots, "slot {} is outside the state",
            span.slot);
    require(std::ranges::count(step.spans, span.slot, &Span::slot) == 1,
            "two spans of a step have slot {}", span.slot);
  }
  require(tokens == step.tokens.size(), "a step has {} tokens and its spans have {}",
          step.tokens.size(), tokens);
}

void check_sampling(const Plan& plan, const Step& step) {
  if (step.sampling.empty()) return;
  const auto* sample =
      plan.operations.empty() ? nullptr : std::get_if<Sample>(&plan.operations.back());
  if (sample == nullptr) fail("a step asks for tokens from a plan that does not sample");
  require(step.sampling.size() == step.output_rows.size(),
          "a step has {} output rows and samples {}", step.output_rows.size(),
          step.sampling.size());
  const int mask_words = ceil_div(plan[sample->logits].width, 32);
  for (const Sampling& row : step.sampling) {
    require(row.recent.size() <= kMaxRecentTokens, "{} tokens are penalized; the limit is {}",
            row.recent.size(), kMaxRecentTokens);
    require(row.mask.empty() || row.mask.size() == mask_words, "a mask has {} words instead of {}",
            row.mask.size(), mask_words);
    check_biases(row.biases, plan[sample->logits].width);
  }
}

void check_transfers(const Plan& plan, const Step& step, const auto& transfers,
                     const std::vector<ValueId>& declared) {
  for (const auto& transfer : transfers) {
    require(std::ranges::count(declared, transfer.value) > 0,
            "the plan does not exchange value {} with the host", static_cast<int>(transfer.value));
    const Value& value = plan[transfer.value];
    const size_t rows =
        value.rows == Value::Rows::Tokens ? step.tokens.size() : step.output_rows.size();
    const size_t bytes = rows * value.width * sizeof(float);
    require(transfer.rows.size() == bytes, "a buffer has {} bytes instead of {}",
            transfer.rows.size(), bytes);
  }
}

}  // namespace

void check_biases(std::span<const Bias> biases, int vocabulary) {
  require(biases.size() <= kMaxBiases, "{} tokens have a bias; the limit is {}", biases.size(),
          kMaxBiases);
  Token last = -1;
  for (const auto& [token, amount] : biases) {
    require(token >= 0 && token < vocabulary,
            "token {} has a bias, but is outside the vocabulary of {} tokens", token, vocabulary);
    require(token > last, "the bias of token {} is given twice, or out of order", token);
    require(std::isfinite(amount), "the bias of token {} is not a finite number", token);
    last = token;
  }
}

void check_step(const Plan& plan, const Capacity& capacity, const Step& step) {
  require(!step.tokens.empty(), "a step has no tokens");
  require(step.tokens.size() <= capacity.tokens && step.spans.size() <= capacity.spans &&
              step.output_rows.size() <= capacity.outputs,
          "a step has {} tokens, {} spans and {} outputs; there is room for {}, {} and {}",
          step.tokens.size(), step.spans.size(), step.output_rows.size(), capacity.tokens,
          capacity.spans, capacity.outputs);
  check_spans(plan, capacity, step);
  int previous = -1;
  for (const int row : step.output_rows) {
    require(row > previous && row < step.tokens.size(), "output row {} is out of place", row);
    previous = row;
  }
  check_sampling(plan, step);
  require(step.failures.empty() || step.failures.size() == step.spans.size(),
          "a step has {} spans, and room for {} failures", step.spans.size(), step.failures.size());
  require(step.inputs.size() == plan.inputs.size(), "a step brings {} of the plan's {} inputs",
          step.inputs.size(), plan.inputs.size());
  check_transfers(plan, step, step.inputs, plan.inputs);
  check_transfers(plan, step, step.outputs, plan.outputs);
}

void check_capacity(const Plan& plan, const Capacity& capacity) {
  const auto check = [](Format format, int head_dim) {
    require(format == Format::F16 || format == Format::Q8_0,
            "the cache cannot be kept in {}; use f16 or q8_0", info(format).name);
    require(head_dim % info(format).scheme.block == 0,
            "a q8_0 cache needs heads that are a multiple of 32 wide, and this model's are {}; "
            "use f16",
            head_dim);
  };
  for (const Cache& cache : plan.caches) {
    check(capacity.key_format, cache.key_dim);
    check(cache.latent ? capacity.key_format : capacity.value_format, cache.value_dim);
  }
}

void check_copy(const Capacity& capacity, Pool pool, int from, int to) {
  for (const int entry : {from, to}) {
    require(entry >= 0 && entry < capacity.entries(pool), "{} {} is outside the cache",
            pool == Pool::Slots ? "slot" : "page", entry);
  }
}

int64_t entry_bytes(const Plan& plan, const Capacity& capacity, Pool pool) {
  int64_t bytes = 0;
  if (pool == Pool::Slots) {
    for (const State& state : plan.states) bytes += state.floats * sizeof(float);
  }
  for (const Cache& cache : plan.caches) {
    if (cache.pool() != pool) continue;
    const int64_t values = cache.latent ? 0 : byte_size(capacity.value_format, cache.value_dim);
    bytes += kPageTokens * (byte_size(capacity.key_format, cache.key_dim) + values) * cache.heads;
  }
  return bytes;
}

int widest_window(const Plan& plan) {
  int window = 0;
  for (const Cache& cache : plan.caches) window = std::max(window, cache.window);
  return window;
}

}  // namespace quern
