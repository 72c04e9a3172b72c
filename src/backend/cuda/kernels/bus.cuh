#pragma once

// How products share the memory bus, and keep it busy between kernels.

#include "backend/cuda/kernels/linear.h"
#include "backend/cuda/kernels/ptx.cuh"
#include "base/integers.h"

namespace treadle::cuda {

/// Keeps fetching ahead to one multiprocessor's share of the memory bus. A burst would fill the
/// queues that the running kernel's reads and writes go through.
class Pacer {
 public:
  __device__ explicit Pacer(int nanoseconds_per_kilobyte)
      : pace_(nanoseconds_per_kilobyte), due_(nanoseconds()) {}

  /// Returns when these bytes may be asked for.
  __device__ void take(int bytes) {
    while (static_cast<int>(due_ - nanoseconds()) > 0) __nanosleep(32);
    due_ += bytes * pace_ / 1024;
  }

 private:
  int pace_;
  uint32_t due_;
};

/// Called by one warp of every block.
__device__ inline void prefetch(const Prefetch& wanted, Pacer pacer) {
  constexpr unsigned kPieceBytes = 8192;
  if (wanted.runs == 0) return;
  const unsigned run_pieces = ceil_div<unsigned>(wanted.run_bytes, kPieceBytes);
#pragma unroll 1
  for (unsigned piece = blockIdx.x; piece < wanted.runs * run_pieces; piece += gridDim.x) {
    const unsigned offset = piece % run_pieces * kPieceBytes;
    const int bytes = min(kPieceBytes, wanted.run_bytes - offset);
    pacer.take(bytes);
    if (lane_id() == 0)
      prefetch_bulk(wanted.first + wanted.stride * (piece / run_pieces) + offset, bytes);
  }
}

class BusMark {
 public:
  __device__ explicit BusMark(const BusTurn& turn)
      : turn_(turn), multiprocessor_(multiprocessor_id() % BusTurn::kMostMultiprocessors) {}

  __device__ void set(bool fetching) const {
    if (turn_.marks != nullptr) *mark(turn_.number) = fetching ? turn_.number : 0;
  }

  __device__ void wait_for_turn() const {
    const int before = turn_.number - 1;
    while (turn_.marks != nullptr && *mark(before) == before) {
    }
  }

 private:
  __device__ volatile int* mark(int number) const {
    return turn_.marks + number % 2 * BusTurn::kMostMultiprocessors + multiprocessor_;
  }

  const BusTurn& turn_;
  unsigned multiprocessor_;  ///< Read once: a block that is preempted may resume on another.
};

}  // namespace treadle::cuda
