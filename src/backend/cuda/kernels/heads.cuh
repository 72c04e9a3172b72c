#pragma once

// Writing a pair of adjacent rows of one head.

#include <cuda_fp8.h>

#include "backend/cuda/kernels/linear.h"
#include "backend/cuda/kernels/ptx.cuh"

namespace treadle::cuda {

/// The cosine and sine for a token's pair of rows.
__device__ inline const float2* turn_of(const HeadOutputs& heads, int token, int row) {
  return heads.turns + ((token << heads.head_shift) + (row & ((1 << heads.head_shift) - 1))) / 2;
}

__device__ inline float2 rotate(float2 value, float2 turn) {
  return {fmaf(value.x, turn.x, -value.y * turn.y), fmaf(value.y, turn.x, value.x * turn.y)};
}

__device__ inline Bf16* query_of(const HeadOutputs& heads, int token, int row) {
  return heads.queries + int64_t{token} * heads.query_rows + row;
}

/// Where a pair of key or value rows lies, from the first head's key at the same place.
struct CachedPair {
  bool is_value = false;
  int offset = 0;

  CachedPair() = default;
  __device__ CachedPair(const HeadOutputs& heads, int row)
      : is_value(row >= heads.query_rows + heads.key_rows) {
    const KvView& cache = heads.cache;
    const int own_row = row - heads.query_rows - (is_value ? heads.key_rows : 0);
    offset = (is_value ? cache.value_offset : 0) +
             (own_row >> heads.head_shift) * cache.head_stride +
             (own_row & ((1 << heads.head_shift) - 1)) * (cache.fp8 ? 1 : 2);
  }

  /// Turns a key first.
  __device__ void store(const KvView& cache, int place, float2 value, float2 turn) const {
    if (!is_value) value = rotate(value, turn);
    std::byte* pair =
        cache.key(place >> cache.page_shift, 0, place & ((1 << cache.page_shift) - 1)) + offset;
    if (cache.fp8) {
      store_if(place != kNotCached, pair,
               __nv_cvt_float2_to_fp8x2(value, __NV_SATFINITE, __NV_E4M3));
    } else {
      store_if(place != kNotCached, pair, pack_bf16(value.x, value.y));
    }
  }
};

}  // namespace treadle::cuda
