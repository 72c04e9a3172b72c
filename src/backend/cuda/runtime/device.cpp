#include "backend/cuda/runtime/device.h"

#include <algorithm>
#include <cstdlib>

#include "backend/cuda/backend.h"

namespace treadle::cuda {
namespace {

constexpr int kPortableSharedBytes = 99 * 1024;

int attribute(cudaDeviceAttr which) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

}  // namespace

std::optional<std::string> why_unavailable() {
  int major = 0;
  const cudaError_t status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  if (status == cudaErrorInsufficientDriver)
    return "there is no NVIDIA driver for CUDA 13 or later";
  if (status != cudaSuccess) return cudaGetErrorString(status);
  if (major < 8) return "the GPU is older than Ampere";
  return std::nullopt;
}

const DeviceTraits& device_traits() {
  static const DeviceTraits traits = [] {
    const bool hopper = attribute(cudaDevAttrComputeCapabilityMajor) == 9 &&
                        std::getenv("TREADLE_CUDA_PORTABLE") == nullptr;
    const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    return DeviceTraits{
        .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
        .shared_bytes = hopper ? shared_bytes : std::min(shared_bytes, kPortableSharedBytes),
        // The clock is in kHz, and the bus makes two transfers in a cycle.
        .bytes_per_nanosecond = 2e-6 * attribute(cudaDevAttrMemoryClockRate) *
                                attribute(cudaDevAttrGlobalMemoryBusWidth) / 8,
        .hopper = hopper};
  }();
  return traits;
}

}  // namespace treadle::cuda
