// How product_lone.cu shares a product out among its blocks, and their shared memory among warps.
#pragma once

#include <algorithm>
#include <span>

#include "backends/cuda/divisor.h"
#include "backends/cuda/kernels/ring.cuh"
#include "backends/cuda/kernels/stage.cuh"

namespace quern::cuda::lone {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarp;
constexpr int kMostParts = 96;
/// Deeper rings take the memory from the product before, which needs it sooner.
constexpr int kMostDepth = 2;
/// Chunks of activations that a warp stages. With a norm, its weights take as many registers.
constexpr int kMostStaged = 5;
constexpr int kMostNormed = kStagingWarps / kWarps;

struct Division {
  int run_ends[Product::kMostTargets];  ///< the runs of panels of all targets are numbered on
  int depths[Product::kMostTargets];    ///< of the rings
  int panels_each;
  Divisor runs;
  Divisor blocks;  ///< any more do the work of the first ones again, and write nothing
  int split_bits;
  int slots_each;       ///< 1 unless the blocks mix
  Divisor places_each;  ///< for a token
  int team_bits;        ///< there are 2^this teams, and warps join them in turn
  int rings_at;         ///< in shared memory
  bool admits_early;

  constexpr int team_warps() const { return kWarps >> team_bits; }
};

/// A block's shared memory. The staged rows follow it, and then the rings.
struct alignas(128) Desk {
  float results[kMostParts][kPanelRows];  ///< by slot, panel and split
  float squares[kStagingWarps];
  uint32_t peaks[kWarps];
  // For each slot:
  int experts[kMostMixed];  ///< -1 for none
  float weights[kMostMixed];
  float scales[kMostMixed];  ///< undo the staging

  QUERN_DEVICE std::byte* staged() { return reinterpret_cast<std::byte*>(this + 1); }
};

inline int team_bits_for(int rows) { return std::bit_width<unsigned>(rows - 1); }

/// That each warp stages.
constexpr int chunks_to_stage(int chunks, int team_bits) {
  return ceil_div(chunks << team_bits, int{kWarps});
}

inline int rings_at(const Matrix& matrix, int rows) {
  return sizeof(Desk) + round_up(rows * matrix.chunks * kStagedBytes, 128);
}

/// Shared memory is handed out in steps of this.
constexpr int kMargin = 128;

/// The most shared memory with which two blocks fit on a processor. Each also takes 1 KiB unseen.
inline int half_of_shared(const Gpu& gpu) { return (gpu.shared_bytes - 1024) / 2; }

inline Division divide(const Gpu& gpu, const Product& product) {
  const Matrix& matrix = product.targets[0].matrix;
  const int slots = std::max(product.slots.ids.width, 1);
  const int slots_each = product.mixes() ? slots : 1;
  Division division = {.split_bits = std::countr_zero<unsigned>(product.splits),
                       .slots_each = slots_each,
                       .places_each = slots / slots_each,
                       .team_bits = team_bits_for(slots_each),
                       .rings_at = rings_at(matrix, slots_each)};
  const auto targets = std::span(product.targets).first(product.target_count);
  int panels = 0;
  for (const Target& target : targets) panels += target.matrix.panels;
  const int places = product.places / slots_each;
  const int most_panels = kMostParts / (slots_each * product.splits);
  const int wave = std::max(gpu.processors / places, 1);
  const int wanted = ceil_div(panels, wave * most_panels) * wave;
  division.panels_each = ceil_div(panels, wanted) - 1;
  do {
    ++division.panels_each;
    int runs = 0;
    for (int i = 0; i < Product::kMostTargets; ++i) {
      if (i < product.target_count)
        runs += ceil_div(targets[i].matrix.panels, division.panels_each);
      division.run_ends[i] = runs;
    }
    division.runs = runs;
  } while (division.runs.value() > wanted && division.panels_each < most_panels);
  division.blocks = division.runs.value() * places;
  return division;
}

/// Gives the rings what room there is, and returns a block's bytes of shared memory.
inline int size_rings(const Gpu& gpu, const Product& product, Division& division) {
  const int parts = division.panels_each * product.splits;
  const int warps = std::min(parts << division.team_bits, kWarps);
  const int chunks_each = ceil_div(parts, division.team_warps()) *
                          ceil_div(product.targets[0].matrix.chunks, product.splits);
  // A long product gains less from the next one's early start than from a full ring.
  const bool alone = chunks_each >= 32 || !gpu.overlaps;
  const int room = (alone ? gpu.shared_bytes : half_of_shared(gpu) - kMargin) - division.rings_at;
  int bytes = 0;
  for (int i = 0; i < product.target_count; ++i) {
    const int round = warps * Ring::place_bytes(product.targets[i].matrix.chunk_bytes);
    division.depths[i] = std::clamp(room / round, 1, std::min(chunks_each, kMostDepth));
    bytes = std::max(bytes, division.depths[i] * round);
  }
  return division.rings_at + bytes;
}

}  // namespace quern::cuda::lone
