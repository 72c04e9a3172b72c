#pragma once

#include <cuda_runtime.h>

#include "backend/cuda/runtime/device.h"

namespace treadle::cuda {

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;  ///< Blocks along x. More than one needs Hopper.
};

/// Launches a kernel that may start before the one ahead of it has finished. A thread must call
/// `wait_for_inputs` before it reads what earlier kernels write, or writes what they read. At least
/// one must call it, so that the kernel's end implies theirs.
template <class Params>
void launch(void (*kernel)(Params), const LaunchShape& shape, cudaStream_t stream,
            const Params& params) {
  if (shape.shared_bytes > 32 * 1024) {
    cudaFuncAttributes fixed{};
    check(cudaFuncGetAttributes(&fixed, kernel));
    if (fixed.maxDynamicSharedSizeBytes < shape.shared_bytes) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 shape.shared_bytes));
    }
  }
  cudaLaunchAttribute attributes[3] = {{cudaLaunchAttributePreferredSharedMemoryCarveout},
                                       {cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  // Kernels can share a multiprocessor only if they agree on how its memory is divided.
  attributes[0].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  attributes[2].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  const unsigned used = !device_traits().hopper ? 0 : shape.cluster > 1 ? 3 : 2;
  const cudaLaunchConfig_t config{shape.grid, dim3(shape.threads), size_t(shape.shared_bytes),
                                  stream,     attributes,          used};
  check(cudaLaunchKernelEx(&config, kernel, params));
}

/// Blocks until the kernel ahead has finished and its writes are visible.
__device__ inline void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next kernel start, once every block has called this or exited.
__device__ inline void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace treadle::cuda
