#pragma once

#include <algorithm>
#include <bit>

#include "backend/cuda/runtime/launch.cuh"

namespace treadle::cuda {

inline constexpr int kRowThreads = 512;

/// The grid of a kernel that draws is (team, rows). A team of more than one block is a cluster.
inline LaunchShape row_shape(int rows, bool may_sweep) {
  int team = 1;
  if (may_sweep && device_traits().hopper) {
    const unsigned room = 4 * device_traits().multiprocessors / rows;
    team = std::clamp<int>(std::bit_floor(room), 1, 8);
  }
  return {dim3(team, rows), kRowThreads, 0, team};
}

/// The blocks that work on one row. All make the same decisions from the same numbers, and they
/// divide among them only the passes over many tiles. No result depends on their number.
class Team {
 public:
  /// All the blocks of this row, or else one alone.
  __device__ explicit Team(bool together) : size_(together ? gridDim.x : 1) {}

  __device__ int size() const { return size_; }
  __device__ bool leads() const { return blockIdx.x == 0; }
  /// False in the blocks that a row which needs only its first can do without.
  __device__ bool needs_this_block() const { return blockIdx.x < size_; }
  __device__ bool is_mine(int item) const { return ((item ^ blockIdx.x) & (size_ - 1)) == 0; }

  __device__ void sync() const {
#if __CUDA_ARCH__ >= 900
    if (size_ > 1) {
      __cluster_barrier_arrive();
      __cluster_barrier_wait();
      return;
    }
#endif
    __syncthreads();
  }

  /// The same shared variable in another block of the team.
  template <class T>
  __device__ T& in_block(int block, T& variable) const {
#if __CUDA_ARCH__ >= 900
    if (size_ > 1) return *static_cast<T*>(__cluster_map_shared_rank(&variable, block));
#endif
    return variable;
  }

 private:
  int size_;
};

}  // namespace treadle::cuda
