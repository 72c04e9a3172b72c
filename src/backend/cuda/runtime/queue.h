#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <vector>

namespace treadle::cuda {

/// The stream that a pass's kernels go to, and a record of them if the pass is being profiled.
///
/// Events between kernels would stop them from overlapping. Instead each kernel notes the clock
/// when its inputs are ready, and is charged with the time until the next one does.
struct Queue {
  cudaStream_t stream = nullptr;
  uint64_t* stamps = nullptr;  ///< In device memory, one for each of `names`.
  std::vector<const char*> names;

  /// Where the kernel about to be launched should note the clock, or null.
  uint64_t* stamp(const char* name) {
    if (stamps == nullptr) return nullptr;
    names.push_back(name);
    return stamps + names.size() - 1;
  }
};

}  // namespace treadle::cuda
