#include "backends/cpu/products.h"

#include <algorithm>

namespace quern::cpu {
namespace {

struct alignas(kLine) Tile {
  float values[kBatchRows][kStripRows];
};

/// The experts' results wait for their sum in waves of this size, which the last cache can hold.
constexpr int64_t kWaveBytes = 8 << 20;
constexpr int64_t kResultBytes = kStripRows * sizeof(float);

size_t rows_in(int64_t strip, int64_t rows) {
  return std::min<int64_t>(kStripRows, rows - strip * kStripRows);
}

/// Writes one token's part of a strip of a matrix with `rows` rows.
void deliver(const float* __restrict product, int64_t token, int64_t strip, int64_t rows,
             const Destination& to) {
  const int64_t first = strip * kStripRows;
  const size_t count = rows_in(strip, rows);
  float* __restrict out = &to.out[token][first];
  const float scale = to.shares.empty() ? to.scale : to.scale * to.shares[token];
  if (to.residual.data == nullptr) {
    for (size_t i = 0; i < count; ++i) out[i] = scale * product[i];
  } else {
    const float* residual = &to.residual[token][first];
    for (size_t i = 0; i < count; ++i) out[i] = residual[i] + scale * product[i];
  }
}

/// Delivers a strip of the weighted sum of a token's slots. `result_of(slot)` is empty for a slot
/// that names no expert.
void deliver_sum(const RowKernels& kernels, const Choices& choices, int64_t token, int64_t strip,
                 const Destination& to, const auto& result_of) {
  alignas(kLine) float sum[kStripRows] = {};
  for (int64_t slot = 0; slot < choices.ids.width; ++slot) {
    kernels.accumulate(result_of(slot), choices.weights[token][slot], sum);
  }
  deliver(sum, token, strip, to.out.width, to);
}

/// Calls `body(batch, strip)`.
void for_each_strip(ThreadPool& pool, std::span<const Batch> batches, int64_t strips,
                    const auto& body) {
  // One token's strip is so short that to claim each alone would hold up the stream of weights.
  constexpr int kShortStripsClaimed = 16;
  const bool brief = std::ranges::all_of(batches, [](Batch batch) { return batch.count == 1; });
  pool.for_each(
      batches.size() * strips,
      [&](int64_t task, int) { body(batches[task / strips], task % strips); },
      brief ? kShortStripsClaimed : 1);
}

/// Calls `body(item, strip)`. Each thread starts with the same strips, whatever the items are.
void for_each_own_strip(ThreadPool& pool, const Matrix& matrix, auto items, const auto& body) {
  pool.for_each(pool.size() * items.size(), [&](int64_t task, int) {
    const auto start = [&](int64_t share) { return matrix.strips() * share / pool.size(); };
    const int64_t share = task / items.size();
    for (int64_t strip = start(share); strip < start(share + 1); ++strip) {
      body(items[task % items.size()], strip);
    }
  });
}

}  // namespace

void Products::reserve(const Matrix& matrix, int64_t tokens) {
  grouping_.reserve(tokens, 1);
  activations_.reserve(matrix, tokens);
}

void Products::reserve(const GatedMatrices& matrices, int64_t tokens, int64_t slots) {
  const Matrix& gate = *matrices.gate.matrix;
  const int64_t places = tokens * slots;
  grouping_.reserve(places, gate.shape().groups);
  activations_.reserve(gate, tokens);
  activations_.reserve(*matrices.up.matrix, tokens);
  activations_.reserve(*matrices.down.matrix, places);
  hidden_.reserve(places * gate.shape().rows * sizeof(float));
  results_.reserve(std::max(kWaveBytes, places * kResultBytes));
}

void Products::reserve_heads(const Matrix& matrix, int64_t tokens, int passed) {
  const int64_t places = tokens * matrix.shape().groups;
  grouping_.reserve(places, matrix.shape().groups);
  activations_.reserve(matrix, places);
  if (passed > 0) hidden_.reserve(places * matrix.shape().columns * sizeof(float));
}

void Products::linear(Rows<const float> in, std::span<const Target> targets) {
  grouping_.dense(in.count);
  project(in, targets);
}

void Products::head_linear(Rows<const float> in, const Matrix& matrix, Rows<> out) {
  const Shape shape = matrix.shape();
  grouping_.by_head(in.count, shape.groups);
  Rows<const float> heads = {in.data, grouping_.places(), in.width / shape.groups};
  const Rows<> results = {out.data, heads.count, out.width / shape.groups};
  if (heads.width > shape.columns) {
    const Rows<> multiplied = {hidden_.data<float>(), heads.count, shape.columns};
    for_each_row(pool_, heads.count, heads.width, [&](int64_t row) {
      std::ranges::copy(heads[row].first(shape.columns), multiplied[row].data());
      std::ranges::copy(heads[row].subspan(shape.columns), &results[row][shape.rows]);
    });
    heads = multiplied;
  }
  const Target target = {{&matrix}, {results}};
  project(heads, {&target, 1});
}

void Products::ffn(Rows<const float> in, const GatedMatrices& matrices,
                   const Destination& destination) {
  grouping_.dense(in.count);
  const Target down = {matrices.down, destination};
  project(hidden(in, matrices), {&down, 1});
}

void Products::experts(Rows<const float> in, const Choices& choices, const GatedMatrices& matrices,
                       const Destination& destination) {
  const Matrix& down = *matrices.down.matrix;
  grouping_.by_expert(choices.ids, down.shape().groups);
  activations_.set(hidden(in, matrices));
  activations_.prepare(down);
  const int64_t places = grouping_.places();
  const int64_t wave = std::max<int64_t>(kWaveBytes / kResultBytes / (places + 1), 1);
  for (int64_t first = 0; first < down.strips(); first += wave) {
    const int64_t strips = std::min(wave, down.strips() - first);
    for_each_strip(pool_, grouping_.batches(), strips, [&](Batch batch, int64_t strip) {
      float* out = results_.data<float>() + (strip * places + batch.first) * kStripRows;
      multiply(matrices.down, first + strip, batch, {}, out);
    });
    combine(first, strips, choices, destination);
  }
}

void Products::each_slot(Rows<const float> in, Rows<const int32_t> ids,
                         const GatedMatrices& matrices, Rows<> out) {
  const Matrix& down = *matrices.down.matrix;
  grouping_.by_expert(ids, down.shape().groups);
  activations_.set(hidden(in, matrices));
  activations_.prepare(down);
  for_each_own_strip(pool_, down, grouping_.batches(), [&](Batch batch, int64_t strip) {
    Tile tile;
    multiply(matrices.down, strip, batch, {}, tile.values[0]);
    for (int i = 0; i < batch.count; ++i) {
      deliver(tile.values[i], grouping_.slots_of_places()[batch.first + i], strip, out.width,
              {out});
    }
  });
}

void Products::warm(const Matrix& down, std::span<const int> experts,
                    const std::function<bool()>& stop) {
  const int64_t bytes = panel_bytes(down.format(), down.shape().columns);
  for_each_own_strip(pool_, down, experts, [&](int expert, int64_t index) {
    const Strip strip = down.strip(expert, index);
    for (int64_t at = 0; at < bytes && (at % (32 * kLine) != 0 || !stop()); at += kLine) {
      for (int panel = 0; panel < kStripPanels; ++panel) {
        __builtin_prefetch(strip.panels + panel * strip.panel_stride + at, 0, 2);
      }
    }
  });
}

void Products::mix(Rows<const float> results, const Choices& choices, int experts,
                   const Destination& destination) {
  const int64_t slots = choices.ids.width;
  const int64_t strips = ceil_div(results.width, kStripRows);
  for_each_row(pool_, choices.ids.count * strips, slots * kStripRows, [&](int64_t index) {
    const int64_t token = index / strips;
    const int64_t strip = index % strips;
    deliver_sum(kernels_.rows, choices, token, strip, destination, [&](int64_t slot) {
      const bool named = choices.ids[token][slot] >= 0 && choices.ids[token][slot] < experts;
      return results[token * slots + slot].subspan(strip * kStripRows,
                                                   named ? rows_in(strip, results.width) : 0);
    });
  });
}

void Products::multiply(const Affine& affine, int64_t strip, Batch batch,
                        std::span<const int> row_at, float* __restrict out) const {
  activations_.multiply(*affine.matrix, strip, batch, row_at, out);
  if (!affine.scales.empty()) {
    const float scale = affine.scales[batch.group];
    for (int i = 0; i < batch.count * kStripRows; ++i) out[i] *= scale;
  }
  if (affine.biases.empty()) return;
  const int64_t rows = affine.matrix->shape().rows;
  const std::span bias =
      affine.biases.subspan(batch.group * rows + strip * kStripRows, rows_in(strip, rows));
  for (int place = 0; place < batch.count; ++place, out += kStripRows) {
    for (size_t i = 0; i < bias.size(); ++i) out[i] += bias[i];
  }
}

void Products::project(Rows<const float> in, std::span<const Target> targets) {
  activations_.set(in);
  int64_t strips = 0;
  for (const Target& target : targets) {
    activations_.prepare(*target.affine.matrix);
    strips += target.affine.matrix->strips();
  }
  for_each_strip(pool_, grouping_.batches(), strips, [&](Batch batch, int64_t strip) {
    const Target* target = targets.data();
    for (; strip >= target->affine.matrix->strips(); ++target) {
      strip -= target->affine.matrix->strips();
    }
    Tile tile;
    multiply(target->affine, strip, batch, grouping_.tokens(), tile.values[0]);
    for (int i = 0; i < batch.count; ++i) {
      deliver(tile.values[i], grouping_.tokens()[batch.first + i], strip,
              target->affine.matrix->shape().rows, target->destination);
    }
  });
}

Rows<const float> Products::hidden(Rows<const float> in, const GatedMatrices& matrices) {
  const Matrix& gate = *matrices.gate.matrix;
  activations_.set(in);
  activations_.prepare(gate);
  activations_.prepare(*matrices.up.matrix);
  const Rows<> out = {hidden_.data<float>(), grouping_.places(), gate.shape().rows};
  for_each_strip(pool_, grouping_.batches(), gate.strips(), [&](Batch batch, int64_t strip) {
    Tile gates;
    Tile ups;
    multiply(matrices.gate, strip, batch, grouping_.tokens(), gates.values[0]);
    multiply(matrices.up, strip, batch, grouping_.tokens(), ups.values[0]);
    for (int i = 0; i < batch.count; ++i) {
      kernels_.rows.gate(matrices.activation, {gates.values[i], rows_in(strip, out.width)},
                         ups.values[i], &out[batch.first + i][strip * kStripRows]);
    }
  });
  return out;
}

void Products::combine(int64_t first_strip, int64_t count, const Choices& choices,
                       const Destination& destination) {
  const int64_t tokens = choices.ids.count;
  const int64_t slots = choices.ids.width;
  for_each_row(pool_, count * tokens, slots * kStripRows, [&](int64_t index) {
    const int64_t strip = index / tokens;
    const int64_t token = index % tokens;
    const Rows<> results = {results_.data<float>() + strip * grouping_.places() * kStripRows,
                            grouping_.places(), kStripRows};
    deliver_sum(kernels_.rows, choices, token, first_strip + strip, destination, [&](int64_t slot) {
      const int place = grouping_.places_of_slots()[token * slots + slot];
      return place == Grouping::kNoPlace ? std::span<float>() : results[place];
    });
  });
}

}  // namespace quern::cpu
