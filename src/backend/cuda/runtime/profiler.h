#pragma once

#include <array>
#include <deque>
#include <vector>

#include "backend/cuda/runtime/device.h"
#include "backend/cuda/runtime/queue.h"
#include "exec/executor.h"

namespace treadle::cuda {

/// Adds up the notes of the clock that profiled passes leave.
class Profiler {
 public:
  explicit Profiler(int most_kernels);

  /// Where a Queue should have its kernels note the clock.
  uint64_t* stamps() const { return stamps_.get(); }

  /// Follows a pass on its stream. The last of `names` only marks the end.
  void fetch(const std::vector<const char*>& names, cudaStream_t stream);
  /// Takes in the oldest pass fetched, which must have finished.
  void collect();

  /// In the order of first launch, and without bytes.
  const std::vector<KernelProfile>& kernels() const { return kernels_; }

 private:
  struct Pass {
    std::vector<const char*> names;
    const uint64_t* stamps;
  };

  DeviceArray<uint64_t> stamps_;
  std::array<PinnedArray<uint64_t>, Executor::kStepsInFlight> fetched_;
  size_t fetches_ = 0;
  std::deque<Pass> passes_;
  std::vector<KernelProfile> kernels_;
};

}  // namespace treadle::cuda
