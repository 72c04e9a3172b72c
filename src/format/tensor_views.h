#pragma once

#include <functional>
#include <span>

#include "format/tensor.h"

namespace treadle {

// Views rearrange other tensors' bytes as they are read, and hold no copy of them.

/// Tensors of one size, end to end, as a tensor of this shape. Throws if their types differ.
Tensor concatenate(std::span<const Tensor> parts, std::vector<int64_t> shape);

/// In each matrix of a [count, rows, columns] tensor, moves the first half of the rows to the even
/// places and the second half to the odd ones.
Tensor interleave_halves(Tensor stack);

/// The rows named, in that order, of a tensor that has `row_count` of them.
Tensor select_rows(const Tensor& tensor, int64_t row_count, std::vector<int> rows);

/// The columns named, in that order, of every row.
Tensor select_columns(const Tensor& tensor, std::vector<int> columns);

/// Each row of a [count, rows, columns] tensor `times` over, each matrix being cut at `rows` rows.
Tensor repeat_rows(const Tensor& stack, int times, int rows);

/// Of a [rows, columns] tensor.
Tensor transposed(const Tensor& matrix);

/// Fills `out` with whole rows, from row `first` on. It is called from many threads.
using RowReader = std::function<void(size_t first, std::span<std::byte> out)>;

/// A tensor whose rows, which run along its last dimension, are computed a few at a time.
Tensor computed(std::string name, DType dtype, std::vector<int64_t> shape, RowReader reader);

/// A function of each element of a floating-point tensor, in F16 or F32.
Tensor map_floats(const Tensor& tensor, std::function<float(float)> function,
                  DType dtype = DType::f32);

/// A function of each element of a tensor of bytes.
template <class Function>
Tensor map_bytes(const Tensor& tensor, Function function) {
  const size_t width = tensor.shape.back();
  auto reader = [source = tensor.data, width, function](size_t first, std::span<std::byte> out) {
    source->read(first * width, out);
    const Function local = function;  // No store to `out` can change it, so the loop vectorises.
    for (std::byte& byte : out) byte = static_cast<std::byte>(local(static_cast<uint8_t>(byte)));
  };
  return computed(tensor.name, DType::u8, tensor.shape, std::move(reader));
}

}  // namespace treadle
