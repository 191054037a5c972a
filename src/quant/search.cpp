// Minimizes the sum of squared errors, in three steps:
//
//   1. For each group, try grids that span a little more or less than its weights. Round to each,
//      refit its scale and offset to those codes by least squares, and keep the best.
//   2. Round the scales and offsets to what the format stores. Where they are small integers, try
//      their neighbours too, and refit the block's scale to the integers that won.
//   3. Round the weights to the grid that is stored.
//
// All weights count alike: favouring the large ones, as is common, did not measure better.
//
// Four groups are searched side by side, one in each lane of a vector. No sum crosses lanes, so the
// result does not depend on the instruction set.
#include "quant/search.h"

#include <algorithm>
#include <cmath>

#include "base/half.h"

namespace quern {
namespace {

constexpr int kLanes = 4;
constexpr int kMaxGroup = 32;
constexpr int kMaxQuads = kChunk / 16 / kLanes;

using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));

Lanes all(float value) { return Lanes{} + value; }
// Both give `b` where `a` is NaN.
Lanes max(Lanes a, Lanes b) { return a > b ? a : b; }
Lanes min(Lanes a, Lanes b) { return a < b ? a : b; }
Lanes ratio(Lanes a, Lanes b) { return b != 0 ? a / b : Lanes{}; }
float total(Lanes a) { return a[0] + a[1] + a[2] + a[3]; }

/// The integers that a code, a group's scale or its offset can stand for.
struct Range {
  float low;
  float high;

  Lanes nearest(Lanes value) const {
    constexpr float kNoFraction = 0x1.8p23F;  // floats of this size are whole numbers
    return min(max(value, all(low)), all(high)) + kNoFraction - kNoFraction;
  }
  float farthest() const { return low < 0 ? low : high; }
};

Range range_of(int bits, int zero) {
  return {static_cast<float>(-zero), static_cast<float>((1 << bits) - 1 - zero)};
}

/// weight = scale × value − offset
struct Grid {
  Lanes scale{};
  Lanes offset{};
};

struct Fit {
  Grid grid;
  Lanes error = all(INFINITY);

  void keep_better(const Fit& other) {
    const auto better = other.error < error;
    grid.scale = better ? other.grid.scale : grid.scale;
    grid.offset = better ? other.grid.offset : grid.offset;
    error = better ? other.error : error;
  }
};

/// Sums over a group. A miss is weight − rounded weight.
struct Sums {
  Lanes value{}, value_value{}, miss{}, miss_value{}, miss_miss{};
};

/// Four groups of weights.
class Quad {
 public:
  void load(const Scheme& scheme, const float* weights) {
    size_ = scheme.group;
    values_ = range_of(scheme.code_bits, scheme.zero);
    // Kernels that move a code's sign to the activation cannot negate -128.
    values_.low = std::max(values_.low, -127.0F);
    lowest_ = all(INFINITY);
    highest_ = -lowest_;
    for (int i = 0; i < size_; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) weights_[i][lane] = weights[lane * size_ + i];
      lowest_ = min(weights_[i], lowest_);
      highest_ = max(weights_[i], highest_);
    }
  }

  /// Step 1 without offsets. The scale's sign puts the largest weight on the range's longer side.
  Grid best_centred() const {
    // Eight bits are so fine that a longer search would cost much time and gain nothing.
    const int candidates = values_.high > 100 ? 4 : 16;
    const Lanes extreme = highest_ > -lowest_ ? highest_ : lowest_;
    Fit best;
    for (int i = 0; i < candidates; ++i) {
      // A quarter of the grids clip the largest weight, and the rest have room to spare.
      const float reach = values_.low + (4.0F * i - candidates) / 16;
      const Grid grid{.scale = extreme / reach};
      best.keep_better(refit_scale(grid, sums(grid)));
    }
    return best.grid;
  }

  /// Step 1 with offsets, which only blocks of one group can store with either sign.
  Grid best_shifted(bool signed_offsets) const {
    const Lanes lowest = signed_offsets ? lowest_ : min(lowest_, Lanes{});
    const Grid plain{(highest_ - lowest) / values_.high, -lowest};
    Fit best{plain, sums(plain).miss_miss};
    const auto attempt = [&](const Grid& grid) {
      Fit fit = refit_both(grid, sums(grid));
      if (!signed_offsets) fit.error = fit.grid.offset >= 0 ? fit.error : all(INFINITY);
      best.keep_better(fit);
    };
    // How far, in steps of the grid, the lowest and the highest weight lie beyond its ends.
    for (const float below : {-0.4F, -0.1F, 0.2F, 0.5F}) {
      for (const float above : {-0.4F, -0.1F, 0.2F, 0.5F}) {
        const Lanes scale = (highest_ - lowest) / (values_.high + below + above);
        attempt({scale, -lowest - below * scale});
      }
    }
    attempt(best.grid);
    return best.grid;
  }

  Sums sums(const Grid& grid) const {
    const Lanes inverse = ratio(all(1), grid.scale);
    Sums sum;
    for (int i = 0; i < size_; ++i) {
      const Lanes shifted = weights_[i] + grid.offset;
      const Lanes value = values_.nearest(shifted * inverse);
      const Lanes miss = shifted - grid.scale * value;
      sum.value += value;
      sum.value_value += value * value;
      sum.miss += miss;
      sum.miss_value += miss * value;
      sum.miss_miss += miss * miss;
    }
    return sum;
  }

  /// Step 3.
  void write_codes(const Grid& grid, int zero, uint8_t* codes) const {
    const Lanes inverse = ratio(all(1), grid.scale);
    for (int i = 0; i < size_; ++i) {
      const Lanes value = values_.nearest((weights_[i] + grid.offset) * inverse);
      for (int lane = 0; lane < kLanes; ++lane) {
        codes[lane * size_ + i] = static_cast<int>(value[lane]) + zero;
      }
    }
  }

 private:
  static Fit refit_scale(const Grid& grid, const Sums& sum) {
    const Lanes change = ratio(sum.miss_value, sum.value_value);
    return {{grid.scale + change, grid.offset}, sum.miss_miss - change * sum.miss_value};
  }

  Fit refit_both(const Grid& grid, const Sums& sum) const {
    const auto count = static_cast<float>(size_);
    const Lanes mean = sum.value / count;
    const Lanes spread = sum.value_value - mean * sum.value;
    const Lanes change = ratio(sum.miss_value - mean * sum.miss, spread);
    const Lanes shift = sum.miss / count - change * mean;
    return {{grid.scale + change, grid.offset - shift},
            sum.miss_miss - change * sum.miss_value - shift * sum.miss};
  }

  int size_;
  Range values_;
  Lanes lowest_, highest_;
  std::array<Lanes, kMaxGroup> weights_;
};

/// Rounds to an f16, and returns it both ways.
float store_f16(float value, uint16_t& bits) {
  bits = to_f16(std::clamp(value, -kMaxF16, kMaxF16));
  return from_f16(bits);
}

/// Step 2 for blocks of one group.
void round_small_blocks(std::span<Grid> grids, Unpacked& out) {
  for (size_t block = 0; block < grids.size() * kLanes; ++block) {
    Grid& grid = grids[block / kLanes];
    const size_t lane = block % kLanes;
    grid.scale[lane] = store_f16(grid.scale[lane], out.block_scales[block]);
    grid.offset[lane] = store_f16(grid.offset[lane], out.block_offsets[block]);
  }
}

/// The f16 of which the largest of the groups' `member` is `multiple` times. It is rounded away
/// from zero, because it is often subnormal, and a unit that is too small would clip.
float choose_unit(std::span<const Grid> grids, Lanes Grid::* member, float multiple,
                  uint16_t& bits) {
  float largest = 0;
  for (const Grid& grid : grids) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (std::abs((grid.*member)[lane]) > std::abs(largest)) largest = (grid.*member)[lane];
    }
  }
  if (std::abs(store_f16(largest / multiple, bits)) < std::abs(largest / multiple)) ++bits;
  return from_f16(bits);
}

/// Step 2 for a block whose groups' scales and offsets are multiples of its own.
void round_large_block(const Scheme& scheme, std::span<const Quad> quads, std::span<Grid> grids,
                       Unpacked& out) {
  const Range range = range_of(scheme.scale_bits, scheme.scale_zero);
  float scale = choose_unit(grids, &Grid::scale, range.farthest(), out.block_scales[0]);
  const float offset = choose_unit(grids, &Grid::offset, range.high, out.block_offsets[0]);
  const int offset_reach = scheme.offsets ? 1 : 0;
  Lanes along{};
  Lanes length{};
  for (size_t quad = 0; quad < quads.size(); ++quad) {
    const Grid ideal{ratio(grids[quad].scale, all(scale)), ratio(grids[quad].offset, all(offset))};
    Fit best;
    for (const float up : {0.0F, -1.0F, 1.0F}) {
      for (int across = -offset_reach; across <= offset_reach; ++across) {
        const Grid whole{range.nearest(ideal.scale + up),
                         range.nearest(ideal.offset + static_cast<float>(across))};
        best.keep_better(
            {whole, quads[quad].sums({whole.scale * scale, whole.offset * offset}).miss_miss});
      }
    }
    const Grid& whole = grids[quad] = best.grid;
    const Sums sum = quads[quad].sums({whole.scale * scale, whole.offset * offset});
    along += whole.scale * sum.miss_value;
    length += whole.scale * whole.scale * sum.value_value;
  }
  if (total(length) > 0)
    scale = store_f16(scale + total(along) / total(length), out.block_scales[0]);
  for (size_t quad = 0; quad < quads.size(); ++quad) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const size_t group = quad * kLanes + lane;
      out.group_scales[group] = static_cast<int>(grids[quad].scale[lane]) + scheme.scale_zero;
      out.group_offsets[group] = static_cast<int>(grids[quad].offset[lane]);
    }
    grids[quad] = {grids[quad].scale * scale, grids[quad].offset * offset};
  }
}

}  // namespace

Unpacked search(const Scheme& scheme, std::span<const float, kChunk> weights) {
  const int quad_weights = scheme.group * kLanes;
  const size_t count = kChunk / quad_weights;
  std::array<Quad, kMaxQuads> quads;
  std::array<Grid, kMaxQuads> grids;
  for (size_t i = 0; i < count; ++i) {
    quads[i].load(scheme, &weights[i * quad_weights]);
    grids[i] =
        scheme.offsets ? quads[i].best_shifted(scheme.scale_bits == 0) : quads[i].best_centred();
  }
  Unpacked out;
  if (scheme.scale_bits == 0) {
    round_small_blocks({grids.data(), count}, out);
  } else {
    round_large_block(scheme, {quads.data(), count}, {grids.data(), count}, out);
  }
  for (size_t i = 0; i < count; ++i) {
    quads[i].write_codes(grids[i], scheme.zero, &out.codes[i * quad_weights]);
  }
  return out;
}

}  // namespace quern
