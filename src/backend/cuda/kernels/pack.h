#pragma once

// Kernels that turn weights as a checkpoint stores them into a PackedMatrix.

#include "backend/cuda/kernels/arrays.h"
#include "format/tensor.h"

namespace treadle::cuda {

/// Where the rows of one tensor go in a packed matrix that may hold several.
struct RowMap {
  int first = 0;
  int step = 1;
  /// If not 0, the two halves of each run of this many rows are interleaved.
  int head_size = 0;

  __host__ __device__ int operator()(int row) const {
    if (head_size != 0) {
      const int half = head_size / 2;
      row = row / head_size * head_size + row % half * 2 + row % head_size / half;
    }
    return first + row * step;
  }
};

/// A rectangle of one matrix, in device memory. Its rows and columns start at even numbers, and
/// all but floats come in whole rows.
struct PackParams {
  enum class Source {
    dense,         ///< [rows, columns]
    transposed,    ///< [columns, rows]
    mxfp4_values,  ///< [rows, columns / 2] bytes. Rows start and end at even numbers.
    mxfp4_scales,  ///< [rows, columns / 32] bytes.
    codes,         ///< [rows, columns] bytes, of which `zero` is subtracted.
    terms,         ///< [rows, groups] pairs of a BF16 scale and offset.
  };

  const std::byte* data = nullptr;
  Source source = Source::dense;
  DType dtype = DType::bf16;
  int zero = 0;
  int first_row = 0;
  int rows = 0;
  int first_column = 0;
  int columns = 0;
  RowMap map;
  PackedMatrix target;
};

void run_pack(cudaStream_t stream, const PackParams& params);

}  // namespace treadle::cuda
