#include "plan/residency.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/report.h"

namespace quern {
namespace {

// The weight of the newest step in each memory, and that of the short memory in an expert's worth.
constexpr float kLatelyRate = 1.0F / 12;
constexpr float kAlwaysRate = 1.0F / 256;
constexpr float kLatelyShare = 0.5F;
/// Keeps fading shares above the subnormal numbers, which are slow.
constexpr float kUnused = 1e-20F;

}  // namespace

Residency::Residency(int experts, int places) : experts_(experts), holders_(places, -1) {}

std::optional<int> Residency::place_of(int expert) const {
  const int place = experts_[expert].place;
  return place >= 0 ? std::optional(place) : std::nullopt;
}

float Residency::worth(int expert) const {
  return kLatelyShare * experts_[expert].lately + (1 - kLatelyShare) * experts_[expert].always;
}

void Residency::note(std::span<const int> used) {
  for (Expert& expert : experts_) expert.in_use = false;
  for (const int id : used) experts_[id].in_use = true;
  for (Expert& expert : experts_) {
    const float now = expert.in_use ? 1 : kUnused;
    expert.lately += kLatelyRate * (now - expert.lately);
    expert.always += kAlwaysRate * (now - expert.always);
  }
}

float Residency::claim_on(int place) const {
  const int holder = holders_[place];
  return holder < 0 ? -1 : experts_[holder].in_use ? 2 : worth(holder);
}

std::optional<int> Residency::weakest_place() const {
  std::optional<int> weakest;
  float least = 2;
  for (int place = 0; place < holders_.size(); ++place) {
    if (const float claim = claim_on(place); claim < least) {
      least = claim;
      weakest = place;
    }
  }
  return weakest;
}

float Residency::gain(int expert) const {
  const std::optional<int> place = weakest_place();
  return place ? std::max(worth(expert) - claim_on(*place), 0.0F) : 0;
}

std::optional<int> Residency::admit(int expert) {
  const std::optional<int> place = weakest_place();
  if (!place || worth(expert) <= claim_on(*place)) return std::nullopt;
  if (holders_[*place] >= 0) expel(holders_[*place]);
  holders_[*place] = expert;
  experts_[expert].place = *place;
  return place;
}

void Residency::expel(int expert) {
  if (const int place = std::exchange(experts_[expert].place, -1); place >= 0) holders_[place] = -1;
}

ExpertRoom divide_room(std::span<const ExpertLayer> layers, int64_t bytes) {
  // More than this in transit makes a stream of experts no smoother.
  constexpr int64_t kMostInTransit = 256 << 20;
  int64_t pair = 0;
  for (const ExpertLayer& layer : layers) pair = std::max(pair, 2 * layer.bytes);
  require(!layers.empty() && bytes >= pair, "a cache of {} is too small for the model's experts",
          format_bytes(bytes));
  const int64_t wanted = std::max(std::min(bytes / 16, kMostInTransit), 4 * pair);
  ExpertRoom room = {std::min(wanted, bytes) / pair * pair, std::vector<int>(layers.size())};
  bytes -= room.transit_bytes;
  for (bool grew = true; grew;) {
    grew = false;
    for (size_t i = 0; i < layers.size(); ++i) {
      if (room.places[i] == layers[i].experts || layers[i].bytes > bytes) continue;
      ++room.places[i];
      bytes -= layers[i].bytes;
      grew = true;
    }
  }
  return room;
}

}  // namespace quern
