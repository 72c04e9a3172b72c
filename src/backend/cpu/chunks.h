#pragma once

#include <span>

#include "backend/cpu/kernels/panel_layout.h"
#include "model/matrix.h"

namespace treadle::cpu {

/// Where the weights of a checkpoint's row go.
struct Destination {
  std::byte* panel;
  int lane;
};

/// The layout that holds a matrix with no rounding, in about as many bytes as its checkpoint.
PanelLayout layout_of(const Matrix& matrix);

/// Reads a row of a quantised matrix for each destination, counting from `first_row` through the
/// stack, and packs them.
void pack_chunks(const Matrix& source, size_t first_row, std::span<const Destination> rows,
                 std::vector<std::byte>& buffer);

/// The weights of a row that `pack_chunks` packed.
void unpack_chunks(const PanelLayout& layout, Destination row, int depth, float* out);

}  // namespace treadle::cpu
