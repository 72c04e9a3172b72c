#pragma once

#include "backend/cuda/runtime/launch.cuh"
#include "backend/cuda/runtime/queue.h"

namespace treadle::cuda {

/// A kernel's parameters, and where it notes the clock for a profile.
template <class Params>
struct Stamped : Params {
  uint64_t* stamp;
};

template <class Params>
void launch(Queue& queue, const char* name, void (*kernel)(Stamped<Params>),
            const LaunchShape& shape, const Params& params) {
  launch(kernel, shape, queue.stream, Stamped<Params>{params, queue.stamp(name)});
}

/// `wait_for_inputs`, and then the profile's note of the clock if there is one to make.
__device__ inline void begin_work(uint64_t* stamp) {
  wait_for_inputs();
  if (stamp != nullptr && (threadIdx.x | blockIdx.x | blockIdx.y) == 0) {
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    *stamp = nanoseconds;
  }
}

}  // namespace treadle::cuda
