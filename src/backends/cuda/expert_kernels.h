// The kernels of the expert cache, as the host sees them. They read the CPU's layout and have its
// arithmetic, so that an expert gives the same bits on either side of the link.
#pragma once

#include "backends/cuda/kernels.h"

namespace quern::cuda {

/// The experts whose slots a launch works on: those in a range that have a home on the device.
struct Wave {
  const std::byte* const* homes;  ///< by expert
  int first = 0;
  int end = 0;

  constexpr bool has(int expert) const {
    return expert >= first && expert < end && homes[expert] != nullptr;
  }
};

/// Activations by place, rounded to bytes as the CPU does it:
///
///   codes:   [octet][32 columns][lane 4 × place + t][columns 4t to 4t + 3, and those 16 further]
///   scales:  [octet][block][place]
///
/// For weights that are floats, `block` is 1 and `codes` is plain rows of floats.
struct Rounded {
  std::byte* codes = nullptr;
  float* scales = nullptr;
  int columns = 0;
  int block = 0;
};

struct Rounding {
  Slots slots;
  const int* places;
  Rows in;  ///< a row for each token; or with `up`, the gate's for each place
  Rows up;
  Activation activation;
  Wave wave;  ///< counts only with `up`
  Rounded out;
};

/// The tokens of a tile.
constexpr int kFewPlaces = kOctet;
constexpr int kManyPlaces = 4 * kOctet;

/// One or two matrices of each expert, of the same format and shape.
struct ExactProduct {
  struct Part {
    int64_t offset;  ///< in a home
    const float* scales;
    Rows biases;
    Rows out;  ///< by place
  };

  Format format;
  std::array<Part, 2> parts;
  int part_count;
  Wave wave;
  Grouping grouping;
  int tile_width;
  int most_tiles;
  Rounded in;
};

void round_activations(Queue& queue, const Rounding& job);
void multiply_exactly(Queue& queue, const ExactProduct& job);

/// How a step that is running consults the host, through pinned memory. Each signal is the number
/// of the last question that has got so far.
struct Mailbox {
  struct Fetch {
    const std::byte* from;
    std::byte* to;
  };
  struct Signals {
    alignas(128) uint32_t asked;
    int layer;
    int tokens;
    uint32_t nanoseconds;           ///< that the fetches of the question before took
    alignas(128) uint64_t ordered;  ///< with the number of fetches in its upper half
    alignas(128) uint64_t answered;
  };

  Signals* signals;
  int32_t* ids;  ///< the question: by slot
  float* in;
  const std::byte** homes;  ///< the orders: null for an expert that the CPU takes
  Fetch* fetches;
  float* results;      ///< the CPU's answer: by slot
  uint32_t* question;  ///< on the device
};

void ask_host(Queue& queue, const Mailbox& mailbox, int layer, Rows in, Rows ids);
/// Waits for the orders, brings the experts of so many bytes each, and copies their `homes`.
void fetch_experts(Queue& queue, const Mailbox& mailbox, int experts, int64_t bytes,
                   const std::byte** homes);
/// As `mix_experts`. It waits for the CPU's results of the slots that are not in the wave.
void mix_with_host(Queue& queue, const Mailbox& mailbox, const Mixing& mixing, const Wave& wave);

}  // namespace quern::cuda
