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

/// Writes one token's part of a strip, and uses `product` up.
void deliver(float* __restrict product, int64_t token, int64_t strip, const Destination& to) {
  const int64_t first = strip * kStripRows;
  const size_t count = rows_in(strip, to.out.width);
  if (!to.bias.empty()) {
    for (size_t i = 0; i < count; ++i) product[i] += to.bias[first + i];
  }
  float* __restrict out = &to.out[token][first];
  const float scale = to.scale;
  if (to.residual.data == nullptr) {
    for (size_t i = 0; i < count; ++i) out[i] = scale * product[i];
  } else {
    const float* residual = &to.residual[token][first];
    for (size_t i = 0; i < count; ++i) out[i] = residual[i] + scale * product[i];
  }
}

}  // namespace

void Products::reserve(const Matrix& matrix, int64_t tokens) {
  grouping_.reserve(tokens, 1);
  activations_.reserve(matrix, tokens);
}

void Products::reserve(const GatedMatrices& matrices, int64_t tokens, int64_t slots) {
  const int64_t places = tokens * slots;
  grouping_.reserve(places, matrices.gate.shape().groups);
  activations_.reserve(matrices.gate, tokens);
  activations_.reserve(matrices.up, tokens);
  activations_.reserve(matrices.down, places);
  hidden_.reserve(places * matrices.gate.shape().rows * sizeof(float));
  results_.reserve(std::max(kWaveBytes, places * kResultBytes));
}

void Products::linear(Rows<const float> in, std::span<const Target> targets) {
  grouping_.dense(in.count);
  activations_.set(in);
  int64_t strips = 0;
  for (const Target& target : targets) {
    activations_.prepare(*target.matrix);
    strips += target.matrix->strips();
  }
  pool_.for_each(grouping_.batches().size() * strips, [&](int64_t task, int) {
    const Batch batch = grouping_.batches()[task / strips];
    int64_t strip = task % strips;
    const Target* target = targets.data();
    for (; strip >= target->matrix->strips(); ++target) strip -= target->matrix->strips();
    Tile tile;
    activations_.multiply(*target->matrix, strip, batch, {}, tile.values[0]);
    for (int i = 0; i < batch.count; ++i) {
      deliver(tile.values[i], batch.first + i, strip, target->destination);
    }
  });
}

void Products::ffn(Rows<const float> in, const GatedMatrices& matrices,
                   const Destination& destination) {
  grouping_.dense(in.count);
  const Target down = {&matrices.down, destination};
  linear(hidden(in, matrices), {&down, 1});
}

void Products::experts(Rows<const float> in, const Choices& choices, const GatedMatrices& matrices,
                       const Destination& destination) {
  const Matrix& down = matrices.down;
  grouping_.by_expert(choices.ids, down.shape().groups);
  activations_.set(hidden(in, matrices));
  activations_.prepare(down);
  const int64_t places = grouping_.places();
  const int64_t wave = std::max<int64_t>(kWaveBytes / kResultBytes / (places + 1), 1);
  for (int64_t first = 0; first < down.strips(); first += wave) {
    const int64_t strips = std::min(wave, down.strips() - first);
    pool_.for_each(grouping_.batches().size() * strips, [&](int64_t task, int) {
      const Batch batch = grouping_.batches()[task / strips];
      const int64_t strip = task % strips;
      float* out = results_.data<float>() + (strip * places + batch.first) * kStripRows;
      activations_.multiply(down, first + strip, batch, {}, out);
    });
    combine(first, strips, choices, destination);
  }
}

Rows<const float> Products::hidden(Rows<const float> in, const GatedMatrices& matrices) {
  activations_.set(in);
  activations_.prepare(matrices.gate);
  activations_.prepare(matrices.up);
  const Rows<> out = {hidden_.data<float>(), grouping_.places(), matrices.gate.shape().rows};
  const int64_t strips = matrices.gate.strips();
  pool_.for_each(grouping_.batches().size() * strips, [&](int64_t task, int) {
    const Batch batch = grouping_.batches()[task / strips];
    const int64_t strip = task % strips;
    Tile gates;
    Tile ups;
    activations_.multiply(matrices.gate, strip, batch, grouping_.tokens(), gates.values[0]);
    activations_.multiply(matrices.up, strip, batch, grouping_.tokens(), ups.values[0]);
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
    alignas(kLine) float sum[kStripRows] = {};
    for (int64_t slot = 0; slot < slots; ++slot) {
      const int place = grouping_.places_of_slots()[token * slots + slot];
      if (place == Grouping::kNoPlace) continue;
      kernels_.rows.accumulate(results[place], choices.weights[token][slot], sum);
    }
    deliver(sum, token, first_strip + strip, destination);
  });
}

}  // namespace quern::cpu
