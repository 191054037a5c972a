#pragma once

#include "backends/cuda/expert_host.h"
#include "backends/cuda/step_table.h"
#include "backends/cuda/weights.h"

namespace quern::cuda {

/// Runs experts that live in the host's memory, of which the device keeps some.
///
/// A pass of few tokens asks the host at each layer. One of many streams every missing expert in
/// waves: a second stream fills one half of the memory for transit while the other is multiplied,
/// and so runs ahead into the next layer.
class ExpertCache {
 public:
  /// All of these must outlive it.
  ExpertCache(const Plan& plan, const Capacity& capacity, const Weights& weights, int threads,
              Queue& queue, Memory& memory);
  ExpertCache(const ExpertCache&) = delete;
  ExpertCache& operator=(const ExpertCache&) = delete;
  ~ExpertCache();

  /// Once the memory is committed.
  void load(const Reporter& reporter) { host_.load(reporter); }
  /// Before each pass that really runs, as a graph or not.
  void prepare(const Pass& pass);
  /// `mixing` lacks only its results and their places. `guess(route, ids)` should queue a route of
  /// `in` that writes only its ids.
  void run(const Experts& op, Rows in, Mixing mixing,
           const std::function<void(const Route&, Rows)>& guess);
  ExpertTraffic traffic() const { return host_.traffic(); }

 private:
  using Layer = ExpertHost::Layer;

  /// What all waves of an operation share.
  struct Job {
    Layer& layer;
    Slots slots;
    int places;
    int tile_width;
    Rows results;
    std::array<Rounded, 2> inputs;  ///< of the gate and the up matrix
  };

  struct Half {
    Event filled = make_event(cudaEventDisableTiming);
    Event freed = make_event(cudaEventDisableTiming);
  };

  void reserve(const Experts& op, int64_t rows, Memory& memory);
  /// How many missing experts each wave of a layer takes.
  int wave_size(const Layer& layer) const;
  void list_homes();
  void stream(const Job& job, int index);
  void multiply(const Job& job, const Wave& wave);

  const Plan& plan_;
  const Weights& weights_;
  Queue& queue_;
  ExpertHost host_;
  std::map<const Experts*, int> index_of_;

  Grouping grouping_;
  std::array<Rounded, cpu::LooseExperts::kMatrices> rounded_;
  float* gates_ = nullptr;
  float* ups_ = nullptr;
  float* results_ = nullptr;
  const std::byte** ordered_homes_ = nullptr;
  const std::byte** streamed_homes_ = nullptr;  ///< [layer][kMaxExperts]
  Pinned streamed_on_host_;

  Stream copies_ = make_stream();
  std::array<Half, 2> halves_;
  std::vector<int> first_half_;  ///< by layer
  bool transit_is_ordered_ = false;
};

}  // namespace quern::cuda
