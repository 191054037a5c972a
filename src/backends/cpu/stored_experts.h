#pragma once

#include <deque>
#include <map>
#include <string>

#include "backends/cpu/loose_experts.h"
#include "plan/backend.h"

namespace quern::cpu {

/// Experts that stay in the file until a step needs them, with a cache of those in use.
class StoredExperts {
 public:
  /// All of these must outlive it. The cache takes `capacity.expert_bytes`.
  StoredExperts(const Plan& plan, const Capacity& capacity, Products& products, ThreadPool& pool);

  /// As `Products::experts`, with the same bits. Returns the rows that are wrong because one of
  /// their experts could not be read, with the cause.
  [[nodiscard]] std::map<int64_t, std::string> run(const Experts& op, Rows<const float> in,
                                                   const Choices& choices,
                                                   const Destination& destination);
  const ExpertTraffic& traffic() const { return traffic_; }

 private:
  struct Layer {
    LooseExperts* experts;
    Residency residency;
    std::byte* places;
  };

  /// Reads what `missing_` lists, and multiplies the slots of the experts in `wave_`.
  void run_wave(Layer& layer, Rows<const float> in, Rows<const int32_t> ids, Rows<> out);

  Products& products_;
  ThreadPool& pool_;
  std::deque<LooseExperts> experts_;
  std::map<const Experts*, Layer> layers_;
  Memory memory_;  ///< those in transit, and then each layer's places
  int64_t transit_bytes_ = 0;
  std::vector<Memory> scratch_;  ///< by thread
  Memory results_;               ///< by slot
  std::vector<int> used_;
  std::vector<int> wave_;
  std::vector<int> missing_;
  std::vector<int32_t> wave_ids_;
  std::map<int, std::string> unreadable_;  ///< in this run, with the causes
  ExpertTraffic traffic_;
};

}  // namespace quern::cpu
