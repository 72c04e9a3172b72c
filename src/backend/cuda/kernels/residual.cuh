#pragma once

// For kernels that write the residual stream 8 columns to a thread.

#include "backend/cuda/kernels/affine_codes.cuh"
#include "backend/cuda/kernels/octet.cuh"

namespace treadle::cuda {

__device__ inline Octet embedding_octet(const PackedMatrix& table, TokenId id, int column) {
  const auto pair = [&](int i) { return weight_pair(table, id, column + 2 * i); };
  return Octet::widen({pair(0), pair(1), pair(2), pair(3)});
}

/// Adjacent threads must hold the two halves of a tile.
__device__ inline void store_residual(const Residual& residual, int token, int column,
                                      const Octet& octet, const Octet& norm_weight) {
  *reinterpret_cast<Octet*>(residual.values + int64_t{token} * residual.width + column) = octet;
  (octet * norm_weight).store(residual.weighted.at(token, column));
  float squares = octet.squares();
  squares += __shfl_xor_sync(3U << (lane_id() & ~1), squares, 1);
  if (column % kTileRows == 0) {
    residual.squares[(int64_t{token} * residual.width + column) / kTileRows] = squares;
  }
}

}  // namespace treadle::cuda
