#pragma once

#include "backend/cuda/kernels/arrays.h"
#include "backend/cuda/kernels/ptx.cuh"

namespace treadle::cuda {

/// A token's RMS factor. Eight adjacent lanes work on it together and all get it.
__device__ inline float norm_factor(const NormInput& norm, int token) {
  const auto* squares = reinterpret_cast<const float4*>(norm.squares + token * norm.tiles);
  const int count = norm.tiles / 4;
  float sum = 0;
  for (int first = lane_id() % 8; first < count; first += 64) {
    float4 parts[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      parts[i] = first + 8 * i < count ? __ldcg(squares + first + 8 * i) : float4{};
    }
#pragma unroll
    for (const float4& part : parts) sum += (part.x + part.y) + (part.z + part.w);
  }
#pragma unroll
  for (int step = 1; step < 8; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  return rsqrtf(fmaf(sum, norm.inverse_width, norm.epsilon));
}

}  // namespace treadle::cuda
