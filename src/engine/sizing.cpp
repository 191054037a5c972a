#include "engine/sizing.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "engine/request.h"

namespace quern {
namespace {

constexpr int64_t kLogitBytes = 128 << 20;
/// Memory shortage cuts the default context no further than this: less would be of little use.
constexpr int kSmallestCut = 2048;
/// A shared cache holds this much by default, or two contexts if that is more.
constexpr int kDefaultCacheTokens = 131072;
/// For one chat: its system prompt, its last two messages and its last answer.
constexpr int kChatSnapshots = 4;

void check_options(const LoadOptions& options) {
  const int context = std::max(options.context, options.longest);
  require(options.context >= 0 && options.longest >= 0 && context <= kMaxContext,
          "a context of {} tokens is out of range; the limit is {}",
          options.context < 0 ? options.context : context, kMaxContext);
  const int sequences = options.sequences.value_or(1);
  require(sequences >= 1 && sequences <= kMaxSequences,
          "cannot run {} sequences at once; the limit is {}", sequences, kMaxSequences);
  const int snapshots = options.snapshots.value_or(0);
  require(snapshots >= 0 && snapshots <= kMaxSequences, "cannot keep {} snapshots; the limit is {}",
          snapshots, kMaxSequences);
  require(options.step_tokens >= 0, "a step cannot have {} tokens", options.step_tokens);
  const int cache = options.cache_tokens.value_or(0);
  require(cache >= 0 && cache <= kMaxContext,
          "a cache of {} tokens is out of range; the limit is {}", cache, kMaxContext);
  require(cache == 0 || context <= cache,
          "a context of {} tokens does not fit in a cache of {}; lower -c or raise --kv-tokens",
          context, cache);
}

/// The largest number up to `most` that fits, or else `least`.
int largest(int least, int most, const auto& fits) {
  while (least < most) {
    const int middle = least + (most - least + 1) / 2;
    if (fits(middle)) {
      least = middle;
    } else {
      most = middle - 1;
    }
  }
  return least;
}

/// The sizes that memory may limit.
struct Counts {
  int context = 0;
  int cache_tokens = 0;  ///< of a shared cache, if that is more than the context
  int sequences = 1;
  int snapshots = 0;
};

/// Starts from the least that will do, and raises what the options leave open, in the order of the
/// `choose` functions, as long as that adds no strain.
class Sizer {
 public:
  Sizer(const models::Model& model, const LoadOptions& options, const Means& means)
      : model_(model),
        options_(options),
        retention_(retention_of(model.plan)),
        needs_(model.plan),
        means_(means) {
    const bool costly = retention_.needs_snapshots();
    counts_ = {.cache_tokens = options.cache_tokens.value_or(0),
               .sequences = costly ? options.sequences.value_or(1) : wanted_sequences(),
               .snapshots = options.snapshots.value_or(costly ? 1 : 0)};
    check_capacity(model.plan, capacity_for(counts_));
  }

  void choose_context(const Reporter& reporter) {
    const int trained = model_.trained_context;
    if (options_.longest > 0) {
      check_fits(options_.longest, options_.context > 0 ? options_.context : trained);
    }
    counts_.context = options_.longest > 0 ? options_.longest : options_.context;
    if (counts_.context == 0) counts_.context = default_context(reporter);
    strain_ = means_.strain(sizing());
    // Once weights are left outside, all else is at their cost.
    budget_ = strain_ == Strain::None ? means_.memory : sizing().memory.total() + means_.memory / 8;
    if (strain_ == Strain::Impossible) budget_ = 0;
    if (counts_.context <= trained) return;
    reporter.note(fmt::format(
        "the context of {} tokens is beyond the {} that the model was trained for; expect worse "
        "answers past that point",
        counts_.context, trained));
  }

  /// Old prefixes fill all of a cache in time, so it takes no more than half of the spare memory.
  void choose_cache() {
    if (options_.cache_tokens != 0) return;
    const MemoryNeed need = sizing().memory;
    const uint64_t limit = budget_ / 2 + (need.total() - need.cache) / 2;
    const int pages = ceil_div(counts_.context, kPageTokens);
    const int wanted = std::min(std::max(kDefaultCacheTokens / kPageTokens, 2 * pages),
                                pages * wanted_sequences());
    counts_.cache_tokens = kPageTokens * largest(pages, wanted, [&](int count) {
                             Counts trial = counts_;
                             trial.cache_tokens = count * kPageTokens;
                             return fits(trial, limit);
                           });
  }

  /// Snapshots fill the room of idle sequences too, so a service takes half of what is still spare.
  void choose_state(const Reporter& reporter) {
    if (!retention_.needs_snapshots()) return;
    const uint64_t limit = shared() ? budget_ / 2 + sizing().memory.total() / 2 : budget_;
    const auto scaled = [&](int size) {
      Counts trial = counts_;
      if (shared()) trial.sequences = options_.sequences.value_or(size);
      trial.snapshots = options_.snapshots.value_or(shared() ? ceil_div(size, 2) : size);
      return trial;
    };
    counts_ = scaled(largest(1, shared() ? kServiceSequences : kChatSnapshots,
                             [&](int size) { return fits(scaled(size), limit); }));
    if (counts_.sequences == wanted_sequences()) return;
    reporter.note(fmt::format(
        "the answers that run at a time are cut from {} to {}, to fit in memory; -np sets another "
        "number",
        wanted_sequences(), counts_.sequences));
  }

  Sizing sizing() const { return sizing_for(counts_); }

 private:
  bool shared() const { return options_.cache_tokens.has_value(); }
  int wanted_sequences() const {
    return options_.sequences.value_or(shared() ? kServiceSequences : 1);
  }
  bool fits(const Counts& counts, uint64_t limit) const {
    const Sizing sizing = sizing_for(counts);
    return sizing.memory.total() <= limit && means_.strain(sizing) <= strain_;
  }

  Strain strain_at(int context) const {
    Counts trial = counts_;
    trial.context = context;
    return means_.strain(sizing_for(trial));
  }

  /// Up to `wanted`, and at least the smallest cut.
  int longest_context(int wanted, Strain most) const {
    const auto will_do = [&](int pages) { return strain_at(pages * kPageTokens) <= most; };
    return std::min(wanted, kPageTokens * largest(kSmallestCut / kPageTokens,
                                                  ceil_div(wanted, kPageTokens), will_do));
  }

  /// The model's own context, within the default limit, the cache and the memory.
  int default_context(const Reporter& reporter) const {
    const int wanted = std::min(model_.trained_context, kDefaultContextLimit);
    const int cache = counts_.cache_tokens;
    const Strain least = strain_at(std::min(wanted, kSmallestCut));
    int context = cache > 0
                      ? std::min(wanted, cache)
                      : longest_context(wanted, std::clamp(least, Strain::Spilled, Strain::Slow));
    const bool spills = strain_at(context) > Strain::None;
    // The longest that fits would leave the weights next to nothing.
    if (spills && cache == 0 && context < wanted) context = std::bit_floor<unsigned>(context);
    if (context < model_.trained_context) {
      const std::string_view why = cache > 0 ? ", to fit in the cache" : ", to fit in memory";
      reporter.note(fmt::format("the context is {} of the model's {} tokens{}; -c sets another",
                                context, model_.trained_context, context < wanted ? why : ""));
    }
    if (least == Strain::None && strain_at(context) > least) {
      reporter.note(fmt::format("with -c {}, all weights would stay on the GPU, which is faster",
                                longest_context(wanted, least)));
    }
    return context;
  }

  int step_tokens(const Counts& counts) const {
    int64_t tokens = std::max(means_.step_tokens, counts.sequences);
    if (options_.all_logits) {
      tokens = std::max<int64_t>(kLogitBytes / sizeof(float) / model_.vocabulary(), 1);
    }
    if (options_.step_tokens > 0) tokens = options_.step_tokens;
    return static_cast<int>(std::min(tokens, int64_t{counts.context} * counts.sequences));
  }

  Capacity capacity_for(const Counts& counts) const {
    const int tokens = step_tokens(counts);
    const int own = ceil_div(counts.context, kPageTokens);
    // The extra pages are for copies of those in whose middle a prompt parts from a cached text.
    const int pages = shared() ? std::max(ceil_div(counts.cache_tokens, kPageTokens), own) + 1
                               : own * counts.sequences + counts.snapshots;
    Capacity capacity = {.tokens = tokens,
                         .outputs = options_.all_logits ? tokens : counts.sequences,
                         .spans = counts.sequences,
                         .pages = pages,
                         .key_format = options_.key_format,
                         .value_format = options_.value_format};
    const int holders = counts.sequences + counts.snapshots;
    if (retention_.recurrent) capacity.slots = holders;
    if (retention_.window > 0) {
      // A window and the span that follows it may each end within a page.
      const int64_t each = (retention_.window - 1) / kPageTokens + 3;
      capacity.window_pages =
          std::min<int64_t>(holders * each + ceil_div<int64_t>(tokens, kPageTokens), pages);
    }
    return capacity;
  }

  Sizing sizing_for(const Counts& counts) const {
    const Capacity capacity = capacity_for(counts);
    MemoryNeed memory = needs_.bare(capacity);
    if (options_.all_logits)
      memory.buffers += sizeof(float) * capacity.tokens * model_.vocabulary();
    return {counts.context, counts.snapshots, capacity, memory, shared()};
  }

  const models::Model& model_;
  const LoadOptions& options_;
  state::Retention retention_;
  Needs needs_;
  const Means& means_;
  Strain strain_ = Strain::None;  ///< that the context brings
  uint64_t budget_ = 0;
  Counts counts_;
};

}  // namespace

state::Retention retention_of(const Plan& plan) {
  return {widest_window(plan), !plan.states.empty()};
}

Sizing choose_sizes(const models::Model& model, const LoadOptions& options, const Means& means,
                    const Reporter& reporter) {
  check_options(options);
  Sizer sizer(model, options, means);
  sizer.choose_context(reporter);
  sizer.choose_cache();
  sizer.choose_state(reporter);
  return sizer.sizing();
}

}  // namespace quern
