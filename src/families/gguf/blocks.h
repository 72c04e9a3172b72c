#pragma once

#include "format/gguf.h"
#include "model/matrix.h"

namespace treadle::families::gguf {

/// A view of a tensor as `count` matrices of `rows` x `columns`, which must be as many weights.
/// A row of any type but floats must be a row of the tensor.
Matrix decode(const GgufTensor& tensor, int count, int rows, int columns);

}  // namespace treadle::families::gguf
