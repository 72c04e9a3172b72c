#pragma once

#include "backend/cuda/runtime/launch.cuh"
#include "backend/cuda/sampling/scores.cuh"
#include "base/integers.h"

/// The first of sampling's two kernels, and the only one that reads all of a row. The grid is
/// (parts of a row, rows), so that even one row spreads over the whole device.
namespace treadle::cuda {

inline constexpr int kSummariseThreads = 128;
inline constexpr int kSummariseTokens = kSummariseThreads * TileShare::kSize;  ///< Of a block.

inline LaunchShape summarise_shape(int rows, int vocabulary) {
  return {dim3(ceil_div(vocabulary, kSummariseTokens), rows), kSummariseThreads};
}

/// Writes this block's part of a row's `summaries`.
template <class Scores>
__device__ void summarise(const Scores& scores, const sampling::Weigher& weigher,
                          sampling::TileSummary* summaries) {
  TileShare share;
  share.tile = (blockIdx.x * kSummariseThreads + threadIdx.x) / TileShare::kLanes;
  scores.read(share);
  float best = -sampling::kInfinity;
#pragma unroll
  for (const float score : share.scores) best = fmaxf(best, score);
  best = reduce_lanes<TileShare::kLanes>(best, [](float a, float b) { return fmaxf(a, b); });
  float mass = 0;
#pragma unroll
  for (const float score : share.scores) mass += weigher.relative_to(best)(score);
  mass = sum_lanes<TileShare::kLanes>(mass);
  if (TileShare::lane() == 0 && share.first_id() < scores.size)
    summaries[share.tile] = {best, mass};
}

}  // namespace treadle::cuda
