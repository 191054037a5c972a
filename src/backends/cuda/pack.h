#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "backends/cuda/layout.h"

namespace quern::cuda {

/// The rows of a panel as the file stores them. A null row is zeros.
using PanelRows = std::array<const std::byte*, kPanelRows>;

/// Writes all the chunks of a panel.
void pack_panel(Format format, const PanelRows& rows, int64_t columns, std::byte* out);

}  // namespace quern::cuda
