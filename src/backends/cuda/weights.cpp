#include "backends/cuda/weights.h"

#include <atomic>

#include "backends/cuda/pack.h"
#include "base/overloaded.h"

namespace quern::cuda {
namespace {

constexpr int64_t kPieceBytes = 2 << 20;

/// A run of panels of one group.
struct Piece {
  const Matrix* matrix;
  const Tensor* upper;
  const Tensor* lower;  ///< null unless the matrix is gated
  int group;
  int first;
  int panels;

  int64_t bytes() const { return panels * matrix->panel_bytes(); }
};

void pack(const Piece& piece, std::vector<std::byte>& stored, std::byte* out) {
  const Matrix& matrix = *piece.matrix;
  const int height = matrix.gated ? kHalfPanel : kPanelRows;
  const int64_t first = int64_t{piece.first} * height;
  const int64_t count = std::min<int64_t>(piece.panels * height, matrix.rows - first);
  const int64_t row_bytes = piece.upper->row_bytes();
  const int64_t bytes = count * row_bytes;
  stored.resize(std::max<size_t>(stored.size(), matrix.gated ? 2 * bytes : bytes));
  const int64_t first_stored = int64_t{piece.group} * matrix.rows + first;
  piece.upper->read_rows(first_stored, std::span(stored).first(bytes));
  if (matrix.gated) piece.lower->read_rows(first_stored, std::span(stored).subspan(bytes, bytes));

  for (int panel = 0; panel < piece.panels; ++panel) {
    PanelRows rows{};
    for (int i = 0; i < kPanelRows; ++i) {
      const int64_t row = panel * height + i % height;
      if (row < count) rows[i] = &stored[i / height * bytes + row * row_bytes];
    }
    pack_panel(matrix.format, rows, piece.upper->shape.columns, out + panel * matrix.panel_bytes());
  }
}

void send(const Piece& piece, Loaders::Buffers& buffers) {
  enter_gpu();
  if (buffers.packed_bytes < piece.bytes()) {
    const int64_t bytes = std::max(piece.bytes(), kPieceBytes);
    buffers.packed = make_pinned(bytes);
    buffers.packed_bytes = bytes;
  }
  pack(piece, buffers.stored, static_cast<std::byte*>(buffers.packed.get()));
  check(cudaMemcpyAsync(piece.matrix->panel(piece.group, piece.first), buffers.packed.get(),
                        piece.bytes(), cudaMemcpyHostToDevice, cudaStreamPerThread),
        "take the weights");
  check(cudaStreamSynchronize(cudaStreamPerThread), "take the weights");
}

}  // namespace

Weights::Weights(const Plan& plan, bool cached_experts, Memory& memory)
    : plan_(plan), cached_experts_(cached_experts) {
  for (const Operation& operation : plan.operations) declare(operation, memory);
}

void Weights::load(Loaders& loaders, const Reporter& reporter) const {
  for (const auto& [id, rows] : floats_) {
    const size_t bytes = rows.width * sizeof(float);
    check(cudaMemcpy2D(rows.data, rows.pitch() * sizeof(float), plan_[id].floats().data(), bytes,
                       bytes, rows.count, cudaMemcpyHostToDevice),
          "take the weights");
  }

  std::vector<Piece> pieces;
  int64_t total = 0;
  for (const auto& [ids, matrix] : matrices_) {
    const int step = static_cast<int>(std::max<int64_t>(kPieceBytes / matrix.panel_bytes(), 1));
    for (int group = 0; group < matrix.groups; ++group) {
      for (int first = 0; first < matrix.panels; first += step) {
        pieces.push_back({&matrix, &plan_[ids.first], ids.second ? &plan_[*ids.second] : nullptr,
                          group, first, std::min(step, matrix.panels - first)});
      }
    }
    total += matrix.bytes();
  }
  std::atomic<int64_t> done = 0;
  loaders.pool.for_each(std::ssize(pieces), [&](int64_t task, int thread) {
    send(pieces[task], loaders.buffers[thread]);
    const int64_t now = done += pieces[task].bytes();
    if (thread == 0 && now < total) reporter.progress("loading", now, total);
  });
  reporter.progress("loading", total, total);
}

GatedTargets Weights::targets(const GatedWeights& ids) const {
  const auto target = [&](const Matrix& matrix, const Adjustment& adjustment) {
    return Target{.matrix = matrix,
                  .bias = floats(adjustment.bias).data,
                  .activation = ids.activation,
                  .scales = floats(adjustment.scale).data};
  };
  const Target down = target(matrix(ids.down), ids.down_adjustment);
  if (!shares_panels(ids)) {
    return {target(matrix(ids.gate), ids.gate_adjustment),
            target(matrix(ids.up), ids.up_adjustment), down};
  }
  Target both = target(matrices_.at({ids.gate, ids.up}), ids.gate_adjustment);
  both.up_bias = floats(ids.up_adjustment.bias).data;
  both.up_scales = floats(ids.up_adjustment.scale).data;
  return {both, std::nullopt, down};
}

void Weights::declare(const Operation& operation, Memory& memory) {
  const auto matrix = [&](WeightId id) { add_matrix({id, std::nullopt}, memory); };
  const auto floats = [&](const auto&... ids) { (add_floats(ids, memory), ...); };
  const auto adjustments = [&](const GatedWeights& ids) {
    for (const auto& [scale, bias] :
         {ids.gate_adjustment, ids.up_adjustment, ids.down_adjustment}) {
      floats(scale, bias);
    }
  };
  const auto gated = [&](const GatedWeights& ids) {
    if (shares_panels(ids)) {
      add_matrix({ids.gate, ids.up}, memory);
    } else {
      matrix(ids.gate);
      matrix(ids.up);
    }
    matrix(ids.down);
    adjustments(ids);
  };
  const auto linear = [&](const Linear& op) {
    for (const Linear::Projection& projection : op.projections) {
      matrix(projection.weight);
      floats(projection.bias);
    }
  };
  const auto ffn = [&](const Ffn& op) {
    gated(op.weights);
    floats(op.share);
  };
  std::visit(
      Overloaded{
          linear, ffn, [&](const Embed& op) { matrix(op.table); },
          [&](const Norm& op) { floats(op.weight); },
          [&](const HeadLinear& op) { matrix(op.weight); },
          [&](const Experts& op) { cached_experts_ ? adjustments(op.weights) : gated(op.weights); },
          [&](const Route& op) { floats(op.router, op.bias, op.selection_bias); },
          [&](const RopeStore& op) { floats(op.query_norm, op.key_norm); },
          [&](const Attention& op) { floats(op.slopes, op.sinks); },
          [&](const Conv& op) { floats(op.weight); },
          [&](const DeltaScan& op) { floats(op.rate, op.decay_bias); }, [](const auto&) {}},
      operation);
}

void Weights::add_matrix(Pair ids, Memory& memory) {
  const Tensor& tensor = plan_[ids.first];
  const auto [columns, rows, groups] = tensor.shape;
  const bool gated = ids.second.has_value();
  Matrix& matrix =
      matrices_[ids] = {.format = tensor.format,
                        .gated = gated,
                        .rows = static_cast<int>(rows),
                        .groups = static_cast<int>(groups),
                        .panels = static_cast<int>(ceil_div(rows, gated ? kHalfPanel : kPanelRows)),
                        .chunks = static_cast<int>(ceil_div(columns, kChunk)),
                        .chunk_bytes = ChunkLayout(info(tensor.format)).bytes};
  memory.reserve(matrix.data, matrix.bytes());
}

void Weights::add_floats(std::optional<WeightId> id, Memory& memory) {
  if (!id) return;
  const Shape& shape = plan_[*id].shape;
  Rows& rows = floats_[*id] = {.count = static_cast<int>(shape.rows),
                               .width = static_cast<int>(shape.columns)};
  memory.reserve(rows.data, rows.count * rows.pitch());
}

bool Weights::shares_panels(const GatedWeights& ids) const {
  return plan_[ids.gate].format == plan_[ids.up].format;
}

}  // namespace quern::cuda
