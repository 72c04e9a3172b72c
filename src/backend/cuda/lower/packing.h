#pragma once

// Which of the back end's formats a checkpoint's matrices go into.

#include <span>

#include "backend/cuda/kernels/arrays.h"
#include "model/matrix.h"

namespace treadle::cuda {

/// The tightest format that holds all of these as parts of one matrix, with no data or size. That
/// is BF16 if they have nothing else in common.
PackedMatrix choose_packing(std::span<const Matrix> parts);

/// A view of a matrix's weights as floats.
Matrix as_floats(const Matrix& matrix);

/// What is subtracted from a stored value to give an affine code.
int code_zero(const Matrix& matrix);

/// [count, rows, 2 * groups]: the scale and the offset of each group of an affine matrix.
Tensor affine_terms(const Matrix& matrix, const PackedMatrix& target);

}  // namespace treadle::cuda
