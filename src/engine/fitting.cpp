#include "engine/fitting.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "engine/work.h"
#include "plan/stage.h"

namespace quern {
namespace {

/// A step long enough to be worth sending all experts across the link for.
constexpr int kStreamingTokens = 2048;

struct Placement {
  std::vector<Part> parts;
  Strain strain = Strain::None;

  Placement& operator+=(const Placement& more) {
    parts.insert(parts.end(), more.parts.begin(), more.parts.end());
    strain = std::max(strain, more.strain);
    return *this;
  }
};

/// Places a model for any capacity that is being tried. Ranges are indices into its cuts.
class Placer {
 public:
  Placer(const models::Model& model, std::span<const Site> sites)
      : plan_(model.plan), sites_(sites) {
    for (int layer = 0; layer < model.layer_starts.size(); ++layer) {
      const size_t start = model.layer_starts[layer];
      if (can_cut(plan_, start)) cuts_.push_back({start, layer});
    }
    cuts_.push_back({plan_.operations.size(), model.layers});
    const size_t pieces = std::max<size_t>(cuts_.size(), 3) - 2;
    require(sites.size() <= pieces, "the model can be split over at most {} ranks, not {}", pieces,
            sites.size());
    // Work keeps the ranks busy alike. Bytes differ from it in the embedding and the head.
    divisions_ = {divide([&](const Operation& op) {
                    return operation_work(plan_, {}, {.sequences = 8}, op).bytes;
                  }),
                  divide([&](const Operation& op) { return held_bytes(op); })};
  }

  Placement place(const Capacity& capacity) {
    std::optional<Placement> best;
    for (const std::vector<size_t>& bounds : divisions_) {
      Placement all;
      for (int rank = 0; rank < sites_.size(); ++rank) {
        all += on_site({rank, bounds[rank], bounds[rank + 1], capacity});
      }
      if (!best || all.strain < best->strain) best = all;
    }
    return *best;
  }

 private:
  struct Range {
    int rank;
    size_t first;
    size_t end;
    const Capacity& capacity;
  };

  double held_bytes(const Operation& operation) const {
    double bytes = 0;
    for (const WeightId id : weights_read(operation)) bytes += plan_[id].held_bytes();
    return bytes;
  }

  /// Gives each rank a share of the cost like its share of the memory, and at least one layer.
  std::vector<size_t> divide(const auto& cost_of) const {
    std::vector<double> before = {0};
    for (const Operation& op : plan_.operations) before.push_back(before.back() + cost_of(op));
    double all_memory = 1;
    for (const Site& site : sites_) all_memory += site.bytes();
    std::vector<size_t> bounds = {0};
    double memory = 0;
    for (size_t rank = 1; rank < sites_.size(); ++rank) {
      memory += sites_[rank - 1].bytes();
      const auto miss = [&](const Part::Cut& cut) {
        return std::abs(before[cut.operation] / before.back() - memory / all_memory);
      };
      const auto first = cuts_.begin() + std::max<size_t>(bounds.back() + 1, 2);
      const auto end = cuts_.end() - (sites_.size() - rank);
      bounds.push_back(std::ranges::min_element(first, end, {}, miss) - cuts_.begin());
    }
    bounds.push_back(cuts_.size() - 1);
    return bounds;
  }

  const Needs& needs(const Range& range) {
    const std::pair key(range.first, range.end);
    if (!needs_.contains(key)) {
      needs_.emplace(key,
                     stage_of(plan_, cuts_[range.first].operation, cuts_[range.end].operation));
    }
    return needs_.at(key);
  }

  Part whole(const Range& range, bool on_gpu, Site::Room room) {
    return {.rank = range.rank,
            .on_gpu = on_gpu,
            .first = cuts_[range.first],
            .end = cuts_[range.end],
            .memory = needs(range).on_device(range.capacity, on_gpu),
            .room = room};
  }

  /// The experts' cache takes what the rest leaves. None if that would save nothing.
  std::optional<Part> with_expert_cache(const Range& range, Part part) {
    const Needs& need = needs(range);
    if (need.least_expert_cache() >= need.experts(part.on_gpu)) return std::nullopt;
    part.experts_outside = need.experts(false);
    part.memory.weights -= need.experts(part.on_gpu);
    const uint64_t left = part.room.bytes - std::min(part.room.bytes, part.memory.total());
    part.memory.expert_cache = std::max(left, need.least_expert_cache());
    return part;
  }

  static Placement alone(const Part& part, Strain strain) {
    return {{part}, part.fits() ? strain : Strain::Impossible};
  }

  Placement on_host(const Range& range, Site::Room room, bool caches_experts) {
    const Part part = whole(range, false, room);
    const auto cached =
        caches_experts && !part.fits() ? with_expert_cache(range, part) : std::nullopt;
    return cached ? alone(*cached, Strain::Slow) : alone(part, Strain::None);
  }

  Placement on_site(const Range& range) {
    const Site& site = sites_[range.rank];
    if (!site.gpu) return on_host(range, site.host, site.caches_experts);
    const Part part = whole(range, true, *site.gpu);
    if (part.fits()) return alone(part, Strain::None);
    if (const auto cached = site.caches_experts ? with_expert_cache(range, part) : std::nullopt) {
      // The CPU's scratch is for steps far shorter than the longest.
      const uint64_t on_host = cached->experts_outside + cached->memory.buffers / 4;
      if (cached->fits() && on_host <= site.host.bytes) return alone(*cached, Strain::Spilled);
    }
    return split(range, site, *site.gpu);
  }

  /// The GPU takes the last layers, since the head is read for every token and the embedding is
  /// not.
  Placement split(const Range& range, const Site& site, Site::Room gpu) {
    const auto back = [&](size_t cut) {
      return whole({range.rank, cut, range.end, range.capacity}, true, gpu);
    };
    size_t cut = range.end - 1;
    for (size_t low = range.first + 1; low < cut;) {
      const size_t middle = (low + cut) / 2;
      if (back(middle).fits()) {
        cut = middle;
      } else {
        low = middle + 1;
      }
    }
    if (cut == range.first) return alone(back(cut), Strain::None);
    Site::Room host = site.host;
    if (site.unified) host.bytes -= std::min(host.bytes, back(cut).memory.total());
    Placement both = on_host({range.rank, range.first, cut, range.capacity}, host, true);
    const bool last_resort = site.unified || needs(range).experts(true) > 0;
    return both += alone(back(cut), last_resort ? Strain::Slow : Strain::Spilled);
  }

  const Plan& plan_;
  std::span<const Site> sites_;
  std::vector<Part::Cut> cuts_ = {{}};
  std::vector<std::vector<size_t>> divisions_;  ///< each the bounds of all ranks
  std::map<std::pair<size_t, size_t>, Needs> needs_;
};

std::string amounts_of(const MemoryNeed& need) {
  std::vector<std::string> amounts;
  for (const auto& [bytes, name] : {std::pair(need.cache, "cache"),
                                    {need.state, "state"},
                                    {need.buffers, "buffers"},
                                    {need.weights, "weights"},
                                    {need.expert_cache, "experts"}}) {
    if (bytes > 0) amounts.push_back(fmt::format("{} of {}", format_bytes(bytes), name));
  }
  return fmt::to_string(fmt::join(amounts, ", "));
}

std::string_view cure_for(const Sizing& sizing, const Part& part) {
  const MemoryNeed& need = part.memory;
  if (need.weights + need.expert_cache > part.room.bytes) {
    if (part.on_gpu)
      return part.room.budgeted ? "raise it, or use --device cpu" : "use --device cpu";
    return part.room.budgeted ? "raise it, or use a smaller model or quantization"
                              : "use a smaller model or quantization, or more machines with mpirun";
  }
  if (need.state > std::max(need.cache, need.buffers)) {
    if (sizing.capacity.spans > 1) return "run fewer sequences at once";
    if (sizing.snapshots > 1) return "keep fewer snapshots";
  }
  if (need.buffers > need.cache + need.state) return "feed fewer tokens a step with -ub";
  const bool roomy = sizing.shared && sizing.cache_tokens() > round_up(sizing.context, kPageTokens);
  return roomy ? "lower --kv-tokens" : "lower the context with -c";
}

}  // namespace

Fit fit_model(const models::Model& model, const LoadOptions& options, std::span<const Site> sites,
              const Reporter& reporter) {
  Placer placer(model, sites);
  Means means = {
      .step_tokens = std::ranges::min(sites, {}, &Site::step_tokens).step_tokens,
      .strain = [&](const Sizing& sizing) { return placer.place(sizing.capacity).strain; }};
  for (const Site& site : sites) means.memory += site.bytes();
  const auto streams = [](const Part& part) { return part.on_gpu && part.experts_outside > 0; };
  if (std::ranges::all_of(placer.place({}).parts, streams)) {
    means.step_tokens = std::max(means.step_tokens, kStreamingTokens);
  }
  const Sizing sizing = choose_sizes(model, options, means, reporter);
  return {sizing, placer.place(sizing.capacity).parts};
}

void check_fit(const Fit& fit) {
  for (const Part& part : fit.parts) {
    if (part.fits()) continue;
    const char* budget = part.on_gpu ? "--gpu-memory" : "--memory";
    fail("the model needs {} for {} ({}), but {} {}; {}", format_bytes(part.memory.total()),
         name_of(fit, part), amounts_of(part.memory),
         part.room.budgeted ? fmt::format("{} leaves", budget) : "there is room for",
         format_bytes(part.room.bytes), cure_for(fit.sizing, part));
  }
}

std::string name_of(const Fit& fit, const Part& part) {
  const int last = part.end.layer - 1;
  const std::string layers = last < part.first.layer ? "the embedding"
                             : last == part.first.layer
                                 ? fmt::format("layer {}", last)
                                 : fmt::format("layers {} to {}", part.first.layer, last);
  return fmt::format("{} on the {}{}", layers, part.on_gpu ? "GPU" : "CPU",
                     fit.parts.back().rank > 0 ? fmt::format(" of rank {}", part.rank) : "");
}

std::vector<std::string> lines_of(const Fit& fit) {
  std::vector<std::string> lines;
  for (const Part& part : fit.parts) {
    std::string& line = lines.emplace_back(fmt::format(
        "{} will take {} of {}: {}", name_of(fit, part), format_bytes(part.memory.total()),
        format_bytes(part.room.bytes), amounts_of(part.memory)));
    if (part.experts_outside == 0) continue;
    line += fmt::format(" out of {} in {}", format_bytes(part.experts_outside),
                        part.on_gpu ? "the host's memory" : "the file");
  }
  return lines;
}

}  // namespace quern
