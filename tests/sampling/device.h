#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include "backend/devices.h"
#include "treadle/sampling.h"

#ifdef TREADLE_CUDA
#include "backend/cuda/runtime/device.h"
#endif

namespace treadle {

class DeviceTest : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (device() == Device::cuda && resolve_device(Device::automatic) != Device::cuda) {
      GTEST_SKIP() << "there is no usable GPU";
    }
  }
  static Device device() { return GetParam(); }
};

#define TREADLE_TEST_ON_DEVICES(Suite)                                            \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::Values(Device::cpu, Device::cuda), \
                           [](const auto& info) { return info.index == 0 ? "cpu" : "cuda"; })
#define TREADLE_TEST_ON_GPU(Suite)                                   \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::Values(Device::cuda), \
                           [](const auto&) { return "cuda"; })

/// Copies to or from the device, after all that is queued there and before anything else.
inline void transfer([[maybe_unused]] Device device, void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
#ifdef TREADLE_CUDA
  if (device == Device::cuda) {
    cuda::check(cudaDeviceSynchronize());
    cuda::check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
    return cuda::check(cudaDeviceSynchronize());
  }
#endif
  std::memcpy(to, from, bytes);
}

template <class T>
std::vector<T> download(Device device, const T* data, size_t size) {
  std::vector<T> values(size);
  transfer(device, values.data(), data, size * sizeof(T));
  return values;
}

/// An array in a device's memory.
template <class T>
class Buffer {
 public:
  Buffer(Device device, const std::vector<T>& values) : device_(device), size_(values.size()) {
#ifdef TREADLE_CUDA
    if (device == Device::cuda) memory_ = cuda::make_device_array<T>(size_);
#endif
    if (device == Device::cpu) memory_ = std::make_unique<T[]>(size_);
    write(values);
  }
  Buffer(Device device, size_t size, T value) : Buffer(device, std::vector<T>(size, value)) {}

  std::span<T> span() const { return {memory_.get(), size_}; }
  void write(const std::vector<T>& values) {
    transfer(device_, memory_.get(), values.data(), values.size() * sizeof(T));
  }
  std::vector<T> read() const { return download(device_, memory_.get(), size_); }

 private:
  Device device_;
  size_t size_;
  std::shared_ptr<T[]> memory_;
};

/// A plan with a workspace full of NaN.
struct Sampler {
  Sampler(Device device, int batch, int vocabulary)
      : plan(device, batch, vocabulary),
        workspace(device, plan.workspace_bytes(), std::byte{0xff}) {}

  void sample(const SampleCall& call) const { plan.sample(call, workspace.span()); }
  void verify(const VerifyCall& call) const { plan.verify(call, workspace.span()); }

  SamplingPlan plan;
  Buffer<std::byte> workspace;
};

#ifdef TREADLE_CUDA
using Graph = std::unique_ptr<CUgraphExec_st, cuda::Releaser<cudaGraphExecDestroy>>;

inline Graph capture(cudaStream_t stream, const auto& queue) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  cuda::check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  queue();
  cuda::check(cudaStreamEndCapture(stream, &graph));
  cuda::check(cudaGraphInstantiate(&runnable, graph));
  cuda::check(cudaGraphDestroy(graph));
  return Graph(runnable);
}
#endif

}  // namespace treadle
