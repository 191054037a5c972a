#pragma once

#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/memory.h"
#include "backends/cpu/rows.h"
#include "backends/cpu/weights.h"
#include "plan/backend.h"

namespace quern::cpu {

struct Projected {
  Rows<const float> queries;
  Rows<const float> keys;
  Rows<const float> values;
};

/// The keys and values of all layers, and the two operations that touch them. A page's layers are
/// adjacent, so memory is committed only for the pages in use.
class PagedCache {
 public:
  PagedCache(const Plan& plan, const Capacity& capacity, const Weights& weights,
             const Kernels& kernels, ThreadPool& pool);

  /// Notes where each token goes, and works out its rotations once for all layers.
  void begin(const Step& step);
  void rope_store(const RopeStore& op, const Projected& in, Rows<> out);
  void attention(const Attention& op, Rows<const float> queries, Rows<> out);
  void copy_page(int from, int to);

 private:
  struct Layer {
    PageLayout layout;
    int heads;
    int64_t offset;  ///< in a page
  };
  struct Place {
    int position;
    int page;
  };
  struct Rotation {
    const Rope* rope;
    std::vector<float> turns;  ///< for each token, as `RowKernels::rotate` takes them
  };
  /// A run of one span's queries for each key head, counted as token × group + head in the group.
  struct QueryRun {
    const Span* span;
    int first_row;  ///< the span's, in the step
    int first;
    int count;
  };

  std::byte* head(const Layer& layer, int page, int index) const;
  const Rotation* find_rotation(const Rope& rope) const;
  float* scratch(int thread) const { return scratch_.data<float>() + thread * scratch_floats_; }
  void split_queries(int group, int heads);

  const Weights& weights_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<Layer> layers_;
  int64_t page_bytes_ = 0;
  Memory pages_;
  int64_t scratch_floats_ = 0;
  Memory scratch_;
  std::vector<Rotation> rotations_;
  std::span<const Span> spans_;
  std::vector<Place> places_;
  std::vector<QueryRun> runs_;
};

}  // namespace quern::cpu
