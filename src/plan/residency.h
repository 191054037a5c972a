// Which experts a cache keeps. It knows no device: a GPU's memory and the host's use it alike.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace quern {

/// The places of one layer's experts. An expert's worth estimates how often the next steps will use
/// it, from a short memory, which follows a text's topic, and a long one, which knows the model's
/// favourites. One that is missed gets a place only by being worth more than its holder.
class Residency {
 public:
  /// All places start empty.
  Residency(int experts, int places);

  std::optional<int> place_of(int expert) const;
  float worth(int expert) const;

  /// Starts a step that uses these experts, each named once. They keep their places through it.
  void note(std::span<const int> used);
  /// How much more an expert is worth than the one that would make way for it, or 0.
  float gain(int expert) const;
  /// Gives a place to an expert that has none, if that is a gain.
  std::optional<int> admit(int expert);
  /// Empties an expert's place, if it has one.
  void expel(int expert);

 private:
  struct Expert {
    float lately = 0;  ///< both are shares of the steps that used it
    float always = 0;
    int place = -1;
    bool in_use = false;
  };

  /// What a place's holder is worth: less than any expert if it is empty, and more if it is in use.
  float claim_on(int place) const;
  std::optional<int> weakest_place() const;

  std::vector<Expert> experts_;
  std::vector<int> holders_;  ///< by place; -1 for none
};

struct ExpertLayer {
  int experts = 0;
  int64_t bytes = 0;  ///< of one
};

/// The parts of an expert cache's memory.
struct ExpertRoom {
  /// For experts that pass through and are not kept. Each half holds one or more of the largest.
  int64_t transit_bytes = 0;
  std::vector<int> places;  ///< by layer
};

/// A cache has room for at least so many of a plan's largest expert.
constexpr int kFewestCachedExperts = 16;

ExpertRoom divide_room(std::span<const ExpertLayer> layers, int64_t bytes);

}  // namespace quern
