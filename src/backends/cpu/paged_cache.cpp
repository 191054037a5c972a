#include "backends/cpu/paged_cache.h"

#include <array>
#include <cmath>
#include <cstring>
#include <limits>

namespace quern::cpu {

PagedCache::PagedCache(const Plan& plan, const Capacity& capacity, const Weights& weights,
                       const Kernels& kernels, ThreadPool& pool)
    : weights_(weights), kernels_(kernels), pool_(pool) {
  for (const Cache& cache : plan.caches) {
    const PageLayout layout = {{capacity.key_format, cache.key_dim},
                               {capacity.value_format, cache.value_dim}};
    layers_.push_back({layout, cache.heads, page_bytes_});
    page_bytes_ += cache.heads * layout.head_bytes();
    const int widest = std::max(layout.keys.padded_dim(), layout.values.padded_dim());
    scratch_floats_ = std::max<int64_t>(scratch_floats_, kAttentionQueries * widest);
  }
  pages_ = Memory(page_bytes_ * capacity.pages);
  scratch_ = Memory(scratch_floats_ * pool.size() * sizeof(float), Memory::Pages::Small);
  places_.reserve(capacity.tokens);

  for (const Operation& operation : plan.operations) {
    if (const auto* op = std::get_if<RopeStore>(&operation); op && !find_rotation(op->rope)) {
      rotations_.push_back(
          {&op->rope, std::vector<float>(capacity.tokens * 2 * op->rope.frequencies.size())});
    }
    if (const auto* op = std::get_if<Attention>(&operation)) {
      const Cache& cache = plan[op->cache];
      const int64_t group = plan[op->queries].width / cache.key_dim / cache.heads;
      runs_.reserve(capacity.tokens * group);
    }
  }
}

std::byte* PagedCache::head(const Layer& layer, int page, int index) const {
  return pages_.data() + page * page_bytes_ + layer.offset + index * layer.layout.head_bytes();
}

const PagedCache::Rotation* PagedCache::find_rotation(const Rope& rope) const {
  const auto found = std::ranges::find_if(rotations_, [&](auto& r) { return *r.rope == rope; });
  return found == rotations_.end() ? nullptr : &*found;
}

void PagedCache::begin(const Step& step) {
  if (layers_.empty()) return;
  spans_ = step.spans;
  places_.clear();
  for (const Span& span : spans_) {
    for (int i = 0; i < span.tokens; ++i) {
      const int position = span.first_position + i;
      places_.push_back({position, span.pages[position / kPageTokens]});
    }
  }
  for (auto& [rope, turns] : rotations_) {
    const size_t pairs = rope->frequencies.size();
    pool_.for_each(places_.size(), [&, rope = rope, turns = turns.data()](int64_t token, int) {
      for (size_t pair = 0; pair < pairs; ++pair) {
        const double angle = places_[token].position * rope->frequencies[pair];
        turns[2 * token * pairs + pair] = rope->magnitude * std::cos(angle);
        turns[(2 * token + 1) * pairs + pair] = rope->magnitude * std::sin(angle);
      }
    });
  }
}

void PagedCache::rope_store(const RopeStore& op, const Projected& in, Rows<> out) {
  const Layer& layer = layers_[static_cast<size_t>(op.cache)];
  const size_t dim = layer.layout.keys.dim;
  const Rows<const float> turns = {find_rotation(op.rope)->turns.data(), out.count,
                                   2 * std::ssize(op.rope.frequencies)};
  pool_.for_each(out.count, [&](int64_t token, int thread) {
    const auto place_head = [&](std::span<const float> from, std::optional<WeightId> norm,
                                float* to) {
      if (norm) {
        kernels_.rows.norm(from, weights_.vector(norm), op.epsilon, to);
      } else {
        std::ranges::copy(from, to);
      }
      kernels_.rows.rotate(op.rope.pairing, turns[token], to);
    };
    for (int64_t first = 0; first < out.width; first += dim) {
      place_head(in.queries[token].subspan(first, dim), op.query_norm, &out[token][first]);
    }
    const auto [position, page] = places_[token];
    for (int index = 0; index < layer.heads; ++index) {
      place_head(in.keys[token].subspan(index * dim, dim), op.key_norm, scratch(thread));
      kernels_.attention.store(layer.layout, scratch(thread),
                               &in.values[token][index * layer.layout.values.dim],
                               position % kPageTokens, head(layer, page, index));
    }
  });
}

/// Long runs share the work of widening the cache; runs are cut shorter only to occupy all threads.
void PagedCache::split_queries(int group, int heads) {
  const int64_t queries = std::ssize(places_) * group * heads;
  const int longest = std::clamp<int64_t>(queries / pool_.size(), 1, kAttentionQueries);
  runs_.clear();
  int first_row = 0;
  for (const Span& span : spans_) {
    const int count = span.tokens * group;
    // The latest queries see the most. They go first, so that the last tasks are short.
    for (int end = count; end > 0; end -= longest) {
      runs_.push_back({&span, first_row, std::max(end - longest, 0), std::min(end, longest)});
    }
    first_row += span.tokens;
  }
}

void PagedCache::attention(const Attention& op, Rows<const float> queries, Rows<> out) {
  const Layer& layer = layers_[static_cast<size_t>(op.cache)];
  const int group = queries.width / layer.layout.keys.dim / layer.heads;
  const std::span<const float> slopes = weights_.vector(op.slopes);
  const std::span<const float> sinks = weights_.vector(op.sinks);
  split_queries(group, layer.heads);
  pool_.for_each(layer.heads * runs_.size(), [&](int64_t task, int thread) {
    const int key_head = task / runs_.size();
    const QueryRun& run = runs_[task % runs_.size()];
    std::array<AttentionTask::Query, kAttentionQueries> list;
    for (int i = 0; i < run.count; ++i) {
      const int row = run.first_row + (run.first + i) / group;
      const int index = key_head * group + (run.first + i) % group;
      list[i] = {.in = &queries[row][index * layer.layout.keys.dim],
                 .out = &out[row][index * layer.layout.values.dim],
                 .position = places_[row].position,
                 .slope = slopes.empty() ? 0 : slopes[index],
                 .sink = sinks.empty() ? -std::numeric_limits<float>::infinity() : sinks[index]};
    }
    kernels_.attention.attend({.op = &op,
                               .layout = layer.layout,
                               .head = head(layer, 0, key_head),
                               .page_stride = page_bytes_,
                               .pages = run.span->pages,
                               .queries = std::span(list).first(run.count),
                               .scratch = scratch(thread)});
  });
}

void PagedCache::copy_page(int from, int to) {
  if (from == to) return;
  std::copy_n(pages_.data() + from * page_bytes_, page_bytes_, pages_.data() + to * page_bytes_);
}

}  // namespace quern::cpu
