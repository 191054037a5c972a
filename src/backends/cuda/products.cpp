#include "backends/cuda/products.h"

#include <algorithm>
#include <limits>

#include "base/error.h"

namespace quern::cuda {
namespace {

constexpr int kNarrowTile = kOctet;
constexpr int kMiddleTile = 4 * kOctet;
/// Up to so many slots, reading an expert twice costs less than grouping would.
constexpr int kMostUngrouped = 16;

/// Enough that one token's product has warps for a large GPU, and more if their runs would be long.
/// Experts get fewer, since in a batch they bring many more.
int splits_for(std::span<const Target> targets, int slots) {
  constexpr int kLongRun = 8;
  const int chunks = targets[0].matrix.chunks;
  int64_t warps = 0;
  for (const Target& target : targets) warps += int64_t{target.matrix.panels} * slots;
  const auto suffice = [&](int splits) {
    return warps * splits >= (chunks > kLongRun * splits ? 2048 : slots > 1 ? 1024 : 1280);
  };
  int splits = 1;
  while (splits < Product::kWarps && 2 * splits <= chunks && !suffice(splits)) splits *= 2;
  return splits;
}

std::array<Matrix, 3> matrices_of(const GatedTargets& targets) {
  return {targets.gate.matrix, targets.up.value_or(targets.gate).matrix, targets.down.matrix};
}

}  // namespace

void Products::reserve(Supply& memory, const Matrix& matrix, int64_t rows) {
  require(rows <= std::numeric_limits<int>::max() / 2,
          "a step would have {} rows; feed fewer tokens a step", rows);
  // The last tile is read whole.
  const int64_t octets = ceil_div(rows, kOctet) * matrix.chunks + kMiddleTile / kOctet;
  memory.reserve(staged_.data, octets * kOctet * kStagedBytes);
  memory.reserve(staged_.scales, rows);
}

void Products::reserve(Supply& memory, const Matrix& matrix, int64_t rows, int slots) {
  const int64_t places = most_places(rows * slots, matrix.groups);
  reserve(memory, matrix, places);
  memory.reserve(results_, places * Rows{.width = matrix.rows}.pitch());
  memory.reserve(grouping_.places, rows * slots);
  memory.reserve(grouping_.tiles, most_tiles(rows * slots, matrix.groups, kNarrowTile));
  memory.reserve(grouping_.tile_count, 1);
}

void Products::reserve_heads(Supply& memory, const Matrix& matrix, int64_t rows) {
  reserve(memory, matrix, round_up<int64_t>(rows, kOctet) * matrix.groups);
}

void Products::reserve(Memory& memory, const GatedTargets& targets, int64_t rows, int slots) {
  const auto [gate, up, down] = matrices_of(targets);
  const int64_t places = slots > 0 ? most_places(rows * slots, gate.groups) : rows;
  reserve(memory, gate, places);
  reserve(memory, down, places);
  const int64_t hidden = places * Rows{.width = gate.rows}.pitch();
  memory.reserve(hidden_, hidden);
  if (targets.up) memory.reserve(up_, hidden);
  if (slots > 0) reserve(memory, down, rows, slots);
}

void Products::linear(Phase phase, const Operand& in, std::span<const Target> targets) {
  while (!targets.empty()) {
    const auto some = targets.first(std::min<size_t>(targets.size(), Product::kMostTargets));
    std::array<Matrix, Product::kMostTargets> matrices;
    std::ranges::transform(some, matrices.begin(), &Target::matrix);
    multiply(phase, arrange(phase, std::span(matrices).first(some.size()), in, {}),
             {in, in.rows.count}, some);
    targets = targets.subspan(some.size());
  }
}

void Products::heads(Phase phase, Rows in, const Matrix& matrix, int passed, Rows out) {
  Product product = arrange(phase, {&matrix, 1}, {in}, {});
  product.tile_width = std::max(product.tile_width, kNarrowTile);
  product.head_tiles = ceil_div(in.count, product.tile_width);
  product.most_tiles = product.head_tiles * matrix.groups;
  product.staged.octets *= matrix.groups;
  stage_heads(queue_, in, matrix.groups, in.width / matrix.groups - passed, out, product.staged);
  // From a head's places back to the tokens' rows, and on to its columns.
  const int64_t step = matrix.rows + passed - round_up(in.count, kOctet) * out.pitch();
  const Target target = {.matrix = matrix, .out = out, .group_step = step};
  launch(phase, product, {&target, 1}, matrix.groups);
}

void Products::ffn(Phase phase, const Operand& in, const GatedTargets& targets) {
  const Product product = arrange(phase, matrices_of(targets), in, {});
  multiply(phase, product, gate(phase, product, in, targets), {&targets.down, 1});
}

void Products::experts(Phase phase, const Operand& in, const GatedTargets& targets, Mixing mixing,
                       const std::optional<OpenChoice>& choice) {
  Target down = targets.down;
  Product product = arrange(phase, matrices_of(targets), in, mixing.slots);
  const bool mixes =
      product.tile_width == 1 && suits_lone(queue_.gpu, down.matrix, mixing.weights.width, false);
  if (choice && mixes && mixing.slots.experts <= kMostOwnExperts) {
    product.choice = choice->choice;
    product.slots_settled = choice->settled;
  } else if (choice) {
    choose_experts(queue_, choice->choice);
  }
  if (product.tile_width > 1) group_slots(queue_, mixing.slots, product.tile_width, grouping_);
  const Staging hidden = gate(phase, product, in, targets);

  product.slots_settled = true;
  if (mixes) {
    product.slot_weights = mixing.weights;
    down.out = mixing.out;
    down.residual = mixing.residual;
    down.scale = mixing.scale;
    multiply(phase, product, hidden, {&down, 1});
    return;
  }
  mixing.places = product.grouping.places;
  down.out = mixing.results = {results_, product.places, down.matrix.rows};
  multiply(phase, product, hidden, {&down, 1});
  mix_experts(queue_, mixing);
}

SlotResults Products::indexed(Phase phase, Rows in, const Matrix& matrix, const Slots& slots) {
  const Product product = arrange(phase, {&matrix, 1}, {in}, slots);
  if (product.tile_width > 1) group_slots(queue_, slots, product.tile_width, grouping_);
  const Target target = {matrix, {results_, product.places, matrix.rows}};
  multiply(phase, product, {{in}, in.count, slots.count() / in.count}, {&target, 1});
  return {target.out, product.grouping.places};
}

Product Products::arrange(Phase phase, std::span<const Matrix> matrices, const Operand& in,
                          Slots slots) const {
  const bool floats = std::ranges::any_of(matrices, is_float, &Matrix::format);
  const bool fits = std::ranges::all_of(matrices, [&](const Matrix& matrix) {
    const bool normed = in.norm != nullptr && matrix.chunks == matrices[0].chunks;
    return suits_lone(queue_.gpu, matrix, 1, normed);
  });
  const bool routed = slots.experts > 0;
  const int count = routed ? slots.count() : in.rows.count;
  const int usual_share = routed ? 2 * count / slots.experts : count;

  Product product = {.places = count, .slots = slots, .slots_settled = !routed};
  if (phase == Phase::Prompt && queue_.gpu.wgmma && !floats) {
    product.tile_width = kWideTile;
  } else if (count > (routed ? kMostUngrouped : 1) || !fits) {
    product.tile_width = usual_share <= kNarrowTile ? kNarrowTile : kMiddleTile;
  }
  product.most_tiles = ceil_div(count, product.tile_width);
  if (routed && product.tile_width > 1) {
    product.places = static_cast<int>(most_places(count, slots.experts));
    product.most_tiles = static_cast<int>(most_tiles(count, slots.experts, product.tile_width));
    product.grouping = grouping_;
  }
  product.staged = {staged_.data, staged_.scales, ceil_div(product.places, kOctet),
                    product.tile_width == kWideTile, product.tile_width != kWideTile};
  return product;
}

void Products::multiply(Phase phase, Product product, const Staging& staging,
                        std::span<const Target> targets) {
  if (product.tile_width == 1) {
    product.operand = staging.operand;
    product.row_for_each_slot = staging.copies == 1;
  } else {
    const auto is_tall = [&](const Target& target) {
      return suits_wgmma(queue_.gpu, target.matrix);
    };
    if (product.tile_width == kMiddleTile && product.slots.experts == 0) {
      product.staged.for_wgmma = std::ranges::all_of(targets, is_tall);
    }
    stage(queue_, staging, product.grouping.places, product.staged);
  }
  launch(phase, product, targets, std::max(product.slots.ids.width, 1));
}

void Products::launch(Phase phase, Product& product, std::span<const Target> targets, int slots) {
  std::ranges::copy(targets, product.targets.begin());
  product.target_count = static_cast<int>(targets.size());
  if (phase == Phase::Generation) product.splits = splits_for(targets, slots);
  if (product.staged.for_wgmma) return multiply_wgmma(queue_, product);
  (product.tile_width == 1 ? multiply_lone : multiply_mma)(queue_, product);
}

Staging Products::gate(Phase phase, const Product& product, const Operand& in,
                       const GatedTargets& targets) {
  const int copies = std::max(product.slots.ids.width, 1);
  const Rows hidden = {hidden_, product.places, targets.gate.matrix.rows};
  std::array both = {targets.gate, targets.up.value_or(Target())};
  both[0].out = hidden;
  both[1].out = {up_, hidden.count, hidden.width};
  multiply(phase, product, {in, in.rows.count, copies}, std::span(both).first(targets.up ? 2 : 1));
  if (targets.up) activate(queue_, targets.gate.activation, hidden, both[1].out);
  return {.operand = {hidden}, .rows = in.rows.count * copies, .sorted = true};
}

}  // namespace quern::cuda
