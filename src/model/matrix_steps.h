#pragma once

#include <vector>

#include "model/matrix.h"

namespace treadle {

/// A group's weights are step * (value - zero) - offset. Both are exact.
struct GroupStep {
  double step = 0;
  double offset = 0;
};

/// Of each group in some rows of an `integers` matrix, counting rows through a stack.
std::vector<GroupStep> group_steps(const Matrix& matrix, size_t first_row, size_t rows);

}  // namespace treadle
