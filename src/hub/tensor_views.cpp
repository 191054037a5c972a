#include "hub/tensor_views.h"

#include <algorithm>
#include <functional>

namespace quern::hub {
namespace {

/// Pieces of equal size, each of which is read from somewhere else.
class PieceSource final : public Source {
 public:
  struct Place {
    const Tensor& tensor;
    uint64_t piece;
  };
  using Locate = std::function<Place(uint64_t piece)>;

  PieceSource(uint64_t size, uint64_t piece_bytes, Locate locate)
      : size_(size), piece_bytes_(piece_bytes), locate_(std::move(locate)) {}

  uint64_t size() const override { return size_; }

  void read(uint64_t offset, std::span<std::byte> out) const override {
    while (!out.empty()) {
      const uint64_t within = offset % piece_bytes_;
      const uint64_t bytes = std::min<uint64_t>(out.size(), piece_bytes_ - within);
      const auto [tensor, piece] = locate_(offset / piece_bytes_);
      tensor.source->read(tensor.offset + piece * piece_bytes_ + within, out.first(bytes));
      out = out.subspan(bytes);
      offset += bytes;
    }
  }

 private:
  uint64_t size_;
  uint64_t piece_bytes_;
  Locate locate_;
};

using Place = PieceSource::Place;

Tensor in_pieces(Tensor like, uint64_t piece_bytes, PieceSource::Locate locate) {
  like.source = std::make_shared<PieceSource>(like.bytes(), piece_bytes, std::move(locate));
  like.offset = 0;
  return like;
}

}  // namespace

Tensor stack(std::vector<Tensor> matrices) {
  Tensor like = matrices.front();
  const int64_t matrix_bytes = like.bytes();
  like.shape.groups = std::ssize(matrices);
  return in_pieces(like, matrix_bytes, [matrices = std::move(matrices)](uint64_t group) {
    return Place{matrices[group], 0};
  });
}

Tensor half_of_rows(const Tensor& tensor, int half) {
  Tensor like = tensor;
  like.shape.rows /= 2;
  return in_pieces(like, like.shape.rows * like.row_bytes(),
                   [tensor, half](uint64_t group) { return Place{tensor, 2 * group + half}; });
}

Tensor interleave_halves(const Tensor& tensor, int64_t head_dim) {
  const int64_t bytes = tensor.shape.rows > 1 ? tensor.row_bytes() : byte_size(tensor.format, 1);
  return in_pieces(tensor, bytes, [tensor, head_dim](uint64_t row) {
    const uint64_t within = row % head_dim;
    return Place{tensor, row - within + within / 2 + within % 2 * (head_dim / 2)};
  });
}

bool same_bytes(const Tensor& a, const Tensor& b) {
  if (a.format != b.format || a.shape != b.shape) return false;
  std::string first(a.row_bytes(), '\0');
  std::string second = first;
  for (int64_t row = 0; row < a.shape.all_rows(); ++row) {
    a.read_rows(row, std::as_writable_bytes(std::span(first)));
    b.read_rows(row, std::as_writable_bytes(std::span(second)));
    if (first != second) return false;
  }
  return true;
}

}  // namespace quern::hub
