#pragma once

#include <span>
#include <vector>

#include "backends/cpu/layout.h"
#include "quant/tensor.h"

namespace quern::cpu {

/// A tensor in panels, in memory that the caller owns. Rows are padded to whole strips with zeros,
/// and each group stands alone.
class Matrix {
 public:
  Matrix() = default;
  Matrix(Format format, Shape shape, std::byte* panels = nullptr)
      : format_(format),
        shape_(shape),
        strips_(ceil_div(shape.rows, kStripRows)),
        panel_bytes_(panel_bytes(format, shape.columns)),
        panels_(panels) {}
  /// Each group lies `offset` bytes into its entry of `homes`.
  Matrix(Format format, Shape shape, std::byte* const* homes, int64_t offset)
      : Matrix(format, shape) {
    homes_ = homes;
    offset_ = offset;
  }

  Format format() const { return format_; }
  const Shape& shape() const { return shape_; }
  /// In each group.
  int64_t strips() const { return strips_; }
  int64_t group_bytes() const { return strips_ * kStripPanels * panel_bytes_; }
  int64_t bytes() const { return shape_.groups * group_bytes(); }

  Strip strip(int64_t group, int64_t index) const {
    return {panel(group, index * kStripRows), strips_ * panel_bytes_, shape_.columns};
  }

  /// Reads one strip of `tensor` and packs it. The tensor is in this matrix's format, or is
  /// dequantized for a matrix of F32. `scratch` is kept between calls to save allocations.
  void pack_strip(const Tensor& tensor, int64_t group, int64_t index,
                  std::vector<std::byte>& scratch) const;

  /// The same from the strip's rows as a file stores them. Allocates nothing.
  void pack_strip(const std::byte* stored, int64_t group, int64_t index) const;

  /// Whole blocks of a row, exactly as the file gives them. Rows are counted on through the groups.
  void read_row(int64_t row, std::span<float> out, int64_t first_column = 0) const;

 private:
  std::byte* panel(int64_t group, int64_t row) const {
    std::byte* start =
        homes_ != nullptr ? homes_[group] + offset_ : panels_ + group * group_bytes();
    const int64_t quarter = row / kPanelRows % kStripPanels;
    return start + (quarter * strips_ + row / kStripRows) * panel_bytes_;
  }

  Format format_ = Format::F32;
  Shape shape_;
  int64_t strips_ = 0;
  int64_t panel_bytes_ = 0;
  std::byte* panels_ = nullptr;
  std::byte* const* homes_ = nullptr;
  int64_t offset_ = 0;
};

}  // namespace quern::cpu
