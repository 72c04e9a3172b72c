#pragma once

#include "format/tensor.h"

namespace treadle {

/// How a matrix of 4-bit or 8-bit values lies in a matrix of 32-bit words, low bits first.
struct Packing {
  /// What a word holds: neighbours in a row, or in a column. AWQ takes even rows before odd ones.
  enum Fields { columns, rows, awq_rows };

  int bits = 4;
  Fields fields = columns;
  bool transposed = false;
  /// Added to every field of a word of `rows`, with carries: GPTQ first stored zero points less 1.
  int excess = 0;

  std::vector<int64_t> word_shape(int64_t height, int64_t width) const;
};

/// A view of the values as [height, width] bytes.
Tensor unpack_words(const Tensor& words, int64_t height, int64_t width, Packing packing);

}  // namespace treadle
