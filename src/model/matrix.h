#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "format/tensor.h"

namespace treadle {

/// How a matrix of small integers gives its weights. For column c of a row,
///
///   weight = scales[c / block] * multipliers[c / group] * (value - zero)
///          - offsets[c / block] * offset_multipliers[c / group]
///
/// Absent multipliers are 1 and absent offsets 0. Every stored integer format is a case of this,
/// with no rounding.
struct IntegerCoding {
  int bits = 0;  ///< 4, 5, 6 or 8: values are below 2^bits.
  int zero = 0;
  int group = 0;                             ///< A multiple of 16 that divides `Matrix::block`.
  std::optional<Tensor> multipliers;         ///< [count, rows, columns / group] signed bytes.
  std::optional<Tensor> offsets;             ///< Like `Matrix::scales`.
  std::optional<Tensor> offset_multipliers;  ///< Like `multipliers`. Only with `offsets`.
};

/// A weight matrix that maps `columns` inputs to `rows` outputs, or a stack of `count` of them.
/// Its tensors may be views that decode a stored format as they are read, by whole rows.
struct Matrix {
  enum class Encoding {
    dense,       ///< `values` is [count, rows, columns], in BF16, F16 or F32.
    transposed,  ///< The same, stored as [count, columns, rows].
    mxfp4,       ///< `values` is [count, rows, columns / 32, 16] bytes of E2M1 pairs, low nibble
                 ///< first; `scales` is [count, rows, columns / 32] bytes, each 2^(byte - 127).
    fp8,         ///< `values` is [count, rows, columns] E4M3 bytes, each times its block's scale.
    integers,    ///< `values` is [count, rows, columns] bytes, a weight to each; see `coding`.
  };

  int count = 1;
  int rows = 0;
  int columns = 0;
  Encoding encoding = Encoding::dense;
  Tensor values;
  /// For `fp8` and `integers`, [count, rows, ceil(columns / block)] in BF16, F16 or F32.
  std::optional<Tensor> scales;
  int block = 0;  ///< Columns that share a scale: all of them, or a multiple of 32.
  IntegerCoding coding;
  /// If not empty, column c multiplies input `input_order[c]`. Never set for a stack.
  std::vector<int> input_order;
};

/// Throws unless the tensors of a matrix have the types and sizes that its fields imply.
void validate(const Matrix& matrix);

/// Bytes that a matrix takes when its values are packed as tightly as their bits allow.
int64_t packed_bytes(const Matrix& matrix);

/// Fills `out` with whole rows of weights from row `first` on, counting rows through a stack.
/// `input_order` is undone: element c of a row multiplies input c. Safe to call from many threads.
void dequantize(const Matrix& matrix, int64_t first, std::span<float> out);

}  // namespace treadle
