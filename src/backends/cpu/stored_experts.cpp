#include "backends/cpu/stored_experts.h"

#include <mutex>

#include "base/error.h"

namespace quern::cpu {

StoredExperts::StoredExperts(const Plan& plan, const Capacity& capacity, Products& products,
                             ThreadPool& pool)
    : products_(products), pool_(pool), scratch_(pool.size()) {
  const std::vector<const Experts*> ops = experts_of(plan);
  std::vector<ExpertLayer> sizes;
  for (const Experts* op : ops) {
    const LooseExperts& experts = experts_.emplace_back(plan, *op);
    sizes.push_back(experts.size());
    const int64_t rows = capacity.rows(plan[op->in]);
    const int64_t slots = plan[op->routing.ids].width;
    products.reserve(experts.matrices(), rows, slots);
    results_.reserve(rows * slots * plan[op->out].width * sizeof(float));
    wave_ids_.reserve(rows * slots);
    for (Memory& each : scratch_) each.reserve(experts.scratch_bytes());
  }
  for (std::vector<int>* list : {&wave_, &missing_}) list->reserve(kMaxExperts);
  used_.reserve(wave_ids_.capacity());

  const int64_t bytes = capacity.expert_bytes.value_or(0);
  const ExpertRoom room = divide_room(sizes, bytes);
  memory_ = Memory(bytes);
  transit_bytes_ = room.transit_bytes;
  std::byte* next = memory_.data() + transit_bytes_;
  for (size_t i = 0; i < ops.size(); ++i) {
    layers_.emplace(ops[i], Layer{&experts_[i], {sizes[i].experts, room.places[i]}, next});
    next += room.places[i] * sizes[i].bytes;
  }
}

std::map<int64_t, std::string> StoredExperts::run(const Experts& op, Rows<const float> in,
                                                  const Choices& choices,
                                                  const Destination& destination) {
  Layer& layer = layers_.at(&op);
  auto& [experts, residency, places] = layer;
  const ExpertLayer size = experts->size();
  used_.assign(choices.ids.all().begin(), choices.ids.all().end());
  std::erase_if(used_, [&](int id) { return id < 0 || id >= size.experts; });
  std::ranges::sort(used_);
  used_.erase(std::unique(used_.begin(), used_.end()), used_.end());
  residency.note(used_);

  const Rows<> results = {results_.data<float>(), in.count * choices.ids.width,
                          destination.out.width};
  int64_t in_transit = 0;
  for (const int expert : used_) {
    ++traffic_.uses;
    if (residency.place_of(expert)) {
      ++traffic_.hits;
    } else {
      const std::optional<int> place = residency.admit(expert);
      if (!place && in_transit + size.bytes > transit_bytes_) {
        run_wave(layer, in, choices.ids, results);
        in_transit = 0;
      }
      experts->home(expert) = place ? places + *place * size.bytes : memory_.data() + in_transit;
      in_transit += place ? 0 : size.bytes;
      missing_.push_back(expert);
    }
    wave_.push_back(expert);
  }
  run_wave(layer, in, choices.ids, results);
  products_.mix(results, choices, size.experts, destination);

  std::map<int64_t, std::string> wrong;
  for (const auto& [expert, cause] : std::exchange(unreadable_, {})) {
    for (int64_t row = 0; row < choices.ids.count; ++row) {
      if (std::ranges::count(choices.ids[row], expert) > 0) wrong.emplace(row, cause);
    }
  }
  return wrong;
}

void StoredExperts::run_wave(Layer& layer, Rows<const float> in, Rows<const int32_t> ids,
                             Rows<> out) {
  const LooseExperts& experts = *layer.experts;
  constexpr int kMatrices = LooseExperts::kMatrices;
  std::mutex mutex;
  pool_.for_each(missing_.size() * kMatrices, [&](int64_t task, int thread) {
    const int expert = missing_[task / kMatrices];
    try {
      experts.load(expert, task % kMatrices, LooseExperts::Reading::Direct, scratch_[thread]);
    } catch (const Error& error) {
      const std::scoped_lock lock(mutex);
      unreadable_.emplace(expert, error.what());
      layer.residency.expel(expert);
      std::erase(wave_, expert);
    }
  });
  traffic_.bytes_moved += missing_.size() * experts.size().bytes;

  wave_ids_.clear();
  for (const int32_t id : ids.all()) {
    wave_ids_.push_back(std::ranges::binary_search(wave_, id) ? id : -1);
  }
  products_.each_slot(in, {wave_ids_.data(), ids.count, ids.width}, experts.matrices(), out);
  wave_.clear();
  missing_.clear();
}

}  // namespace quern::cpu
