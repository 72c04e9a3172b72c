#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <source_location>

#include "base/error.h"

namespace treadle::cuda {

inline void check(cudaError_t status, std::source_location at = std::source_location::current()) {
  if (status != cudaSuccess) {
    fail("CUDA failed in {}: {}", at.function_name(), cudaGetErrorString(status));
  }
}

template <auto Release>
struct Releaser {
  void operator()(auto* handle) const { Release(handle); }
};

template <class T>
using DeviceArray = std::unique_ptr<T[], Releaser<cudaFree>>;

/// Host memory that kernels can read and write, at the same address.
template <class T>
using PinnedArray = std::unique_ptr<T[], Releaser<cudaFreeHost>>;

using Stream = std::unique_ptr<CUstream_st, Releaser<cudaStreamDestroy>>;
using Event = std::unique_ptr<CUevent_st, Releaser<cudaEventDestroy>>;

template <class T>
DeviceArray<T> make_unset_device_array(size_t count) {
  void* memory = nullptr;
  if (cudaMalloc(&memory, count * sizeof(T)) == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    fail("the GPU is out of memory: {} bytes more were needed", count * sizeof(T));
  }
  check(cudaGetLastError());
  return DeviceArray<T>(static_cast<T*>(memory));
}

/// Zero-filled.
template <class T>
DeviceArray<T> make_device_array(size_t count) {
  DeviceArray<T> array = make_unset_device_array<T>(count);
  check(cudaMemset(array.get(), 0, count * sizeof(T)));
  check(cudaStreamSynchronize(nullptr));
  return array;
}

template <class T>
PinnedArray<T> make_pinned_array(size_t count) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, count * sizeof(T)));
  return PinnedArray<T>(static_cast<T*>(memory));
}

inline Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return Stream(stream);
}

inline Event make_event(unsigned flags = cudaEventDisableTiming) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags));
  return Event(event);
}

struct DeviceTraits {
  int multiprocessors = 0;
  int shared_bytes = 0;             ///< The most that one block can have.
  double bytes_per_nanosecond = 0;  ///< The memory bus's peak.
  /// Clusters, bulk copies, wgmma and dependent launch may be used. Setting TREADLE_CUDA_PORTABLE
  /// turns this off, to test on a Hopper card what the others run.
  bool hopper = false;
};

/// Of the current device.
const DeviceTraits& device_traits();

}  // namespace treadle::cuda
