// Attention, a page at a time with an online softmax. Positions are in the lanes for the scores and
// dimensions for the values (see page.h), so each query's sums have one order, whatever other
// queries share its task. A page that a query cannot see leaves its state unchanged.
#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/rounding.h"
#include "backends/cpu/kernels/tiles.h"
#include "base/half.h"

namespace quern::cpu::QUERN_TIER {
namespace {

constexpr int kScaleGroup = 32;
constexpr int kPageVectors = kPageTokens / kLanes;
static_assert(kPageTokens % kSlabRows == 0 && kScaleGroup % kSlabRows == 0);

/// The cache never holds an infinity or a NaN, so a weight of zero always hides a value.
Floats saturate(Floats value, float limit) {
  return smaller(larger(value, splat(-limit)), splat(limit));
}

/// Writes a head. `index(dimension)` is where each element goes.
void store_head(PagePart part, const float* head, int slot, std::byte* out, auto index) {
  if (part.format == Format::F16) {
    for_each_stretch(part.dim, [&](Stretch at) {
      uint16_t halves[kLanes];
      store_f16(halves, saturate(at.load(head), kMaxF16));
      for (size_t i = 0; i < at.count; ++i) store(out + 2 * index(at.first + i), halves[i]);
    });
    return;
  }
  for (int first = 0; first < part.dim; first += kScaleGroup) {
    float values[kScaleGroup];
    for (int i = 0; i < kScaleGroup; i += kLanes) {
      store(values + i, saturate(load<Floats>(head + first + i), 127 * kMaxF16));
    }
    int8_t codes[kScaleGroup];
    uint16_t scales[kLanes];
    store_f16(scales, splat(round_to_bytes<kScaleGroup>(values, codes)));
    store(out + part.scales_at() + 2 * (first / kScaleGroup * kPageTokens + slot), scales[0]);
    for (int i = 0; i < kScaleGroup; ++i) store(out + index(first + i), codes[i]);
  }
}

QUERN_KERNEL void store_position(const PageLayout& layout, const float* key, const float* value,
                                 int slot, std::byte* head) {
  const size_t key_start = slot / kPanelRows * layout.keys.dim * kPanelRows + slot % kPanelRows;
  store_head(layout.keys, key, slot, head,
             [&](size_t dim) { return key_start + dim * kPanelRows; });
  store_head(layout.values, value, slot, head + layout.keys.bytes(), [&](size_t dim) {
    return (dim / kPanelRows * kPageTokens + slot) * kPanelRows + dim % kPanelRows;
  });
}

class Attender {
 public:
  explicit Attender(const AttentionTask& task)
      : task_(task), count_(task.queries.size()), stride_(task.layout.values.padded_dim()) {
    for (int i = 0; i < count_; ++i) {
      const float sink = task.queries[i].sink;
      query_rows_[i] = task.queries[i].in;
      score_rows_[i] = scores_[i];
      largest_[i] = larger(sink, std::numeric_limits<float>::lowest());
      sums_[i] = Floats{sink > -kInfinity ? 1.0F : 0.0F};
    }
    std::fill_n(task.scratch, count_ * stride_, 0.0F);
  }

  void run() {
    const int end = task_.queries.back().position + 1;
    const int window = task_.op->window;
    const int start = window > 0 ? std::max(task_.queries.front().position + 1 - window, 0) : 0;
    for (int page = start / kPageTokens; page * kPageTokens < end; ++page) {
      const int first = page * kPageTokens;
      const int positions = std::min(end - first, kPageTokens);
      const std::byte* head = task_.head + task_.pages[page] * task_.page_stride;
      const int next_page = first + kPageTokens < end ? page + 1 : page;
      to_next_page_ = (task_.pages[next_page] - task_.pages[page]) * task_.page_stride;
      score(head, positions);
      for (int i = 0; i < count_; ++i) soften(i, first);
      add_values(head + task_.layout.keys.bytes(), positions);
    }
    for (int i = 0; i < count_; ++i) {
      const float inverse = 1 / sum_of(sums_[i]);
      for_each_stretch(task_.layout.values.dim, [&](Stretch at) {
        at.store(task_.queries[i].out, at.load(task_.scratch + i * stride_) * inverse);
      });
    }
  }

 private:
  static constexpr int kWidenedColumns = 128;

  /// Widens columns of a slab of the keys or the values. Int8 takes `scale(column, vector)`.
  void widen(PagePart part, const std::byte* panels, int panel_columns, int slab, int first,
             int columns, auto scale) {
    const auto each = [&](int bytes, auto read) {
      SlabBlock block(panels, panel_columns * kPanelRows * bytes, slab);
      block.advance(first * kPanelRows * bytes);
      for (int column = 0; column < columns; ++column, block.advance(kPanelRows * bytes)) {
        for_each_sum<1>([&](int, int vector) {
          const std::byte* from = block.at(vector, 0, bytes);
          if (place_of(0, vector).lane == 0) __builtin_prefetch(from + to_next_page_, 0, 2);
          widened_[column][vector] = read(from, first + column, vector);
        });
      }
    };
    if (part.format == Format::F16) {
      each(2, [](const std::byte* from, int, int) { return load_f16(from); });
    } else {
      each(1, [&](const std::byte* from, int column, int vector) {
        return to_floats(load_i8(from)) * scale(column, vector);
      });
    }
  }

  void score(const std::byte* keys, int positions) {
    const PagePart part = task_.layout.keys;
    std::memset(scores_, 0, count_ * sizeof scores_[0]);
    for (int slab = 0; slab * kSlabRows < positions; ++slab) {
      const std::byte* scales = keys + part.scales_at() + 2 * slab * kSlabRows;
      for (int first = 0; first < part.dim; first += kWidenedColumns) {
        const int columns = std::min(kWidenedColumns, part.dim - first);
        widen(part, keys, part.dim, slab, first, columns, [&](unsigned dim, int vector) {
          return load_f16(scales + 2 * (dim / kScaleGroup * kPageTokens + vector * kLanes));
        });
        for_each_tile<1, kFloatTileTokens>(count_, [&](int query, auto queries) {
          float_tile<queries>(widened_, columns, query_rows_ + query, first,
                              &scores_[query][slab * kSlabRows], kPageTokens);
        });
      }
    }
  }

  /// Turns one query's scores into weights, and rescales what it has summed so far to match.
  void soften(int index, int first_position) {
    const Attention& op = *task_.op;
    const AttentionTask::Query& query = task_.queries[index];
    const unsigned reach = op.window > 0 ? op.window : INT32_MAX;
    const unsigned farthest = query.position - first_position;
    const bool sees_all = farthest >= kPageTokens - 1 && farthest < reach;
    Floats scores[kPageVectors];
    Floats top = splat(largest_[index]);
    QUERN_UNROLL
    for (int i = 0; i < kPageVectors; ++i) {
      const Ints distance = query.position - first_position - i * kLanes - lane_numbers();
      Floats score = load<Floats>(&scores_[index][i * kLanes]) * op.scale;
      if (op.soft_cap > 0) score = op.soft_cap * tanh(score / op.soft_cap);
      if (query.slope != 0) score -= query.slope * to_floats(distance);
      scores[i] = sees_all ? score : as<Words>(distance) < reach ? score : splat(-kInfinity);
      top = larger(scores[i], top);
    }
    const float largest = largest_of(top);
    if (largest > largest_[index]) {
      const Floats shrink = exp(splat(largest_[index] - largest));
      sums_[index] *= shrink;
      float* sums = task_.scratch + index * stride_;
      for (int i = 0; i < stride_; i += kLanes) store(sums + i, load<Floats>(sums + i) * shrink);
      largest_[index] = largest;
    }
    QUERN_UNROLL
    for (int i = 0; i < kPageVectors; ++i) {
      const Floats weights = exp(scores[i] - largest);
      sums_[index] += weights;
      store(&scores_[index][i * kLanes], weights);
    }
  }

  void add_values(const std::byte* values, int positions) {
    const PagePart part = task_.layout.values;
    float scales[kPageTokens];
    for (int slab = 0; slab * kSlabRows < part.dim; ++slab) {
      const int first = slab * kSlabRows;
      if (part.format != Format::F16 && first % kScaleGroup == 0) {
        const std::byte* stored = values + part.scales_at() + 2 * first / kScaleGroup * kPageTokens;
        for (int i = 0; i < kPageTokens; i += kLanes) store(scales + i, load_f16(stored + 2 * i));
      }
      widen(part, values, kPageTokens, slab, 0, positions,
            [&](int position, int) { return splat(scales[position]); });
      for_each_tile<1, kFloatTileTokens>(count_, [&](int query, auto queries) {
        float_tile<queries>(widened_, positions, score_rows_ + query, 0,
                            task_.scratch + query * stride_ + first, stride_);
      });
    }
  }

  const AttentionTask& task_;
  const int count_;
  const int stride_;
  int64_t to_next_page_ = 0;
  const float* query_rows_[kAttentionQueries];
  const float* score_rows_[kAttentionQueries];
  float largest_[kAttentionQueries];
  Floats sums_[kAttentionQueries];
  alignas(kLine) float scores_[kAttentionQueries][kPageTokens];
  Column widened_[kWidenedColumns];
};

QUERN_KERNEL void attend(const AttentionTask& task) { Attender(task).run(); }

}  // namespace

constexpr AttentionKernels kAttention = {store_position, attend};

}  // namespace quern::cpu::QUERN_TIER
