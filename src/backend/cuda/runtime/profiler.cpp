#include "backend/cuda/runtime/profiler.h"

#include <algorithm>

namespace treadle::cuda {

Profiler::Profiler(int most_kernels) : stamps_(make_device_array<uint64_t>(most_kernels)) {
  for (auto& stamps : fetched_) stamps = make_pinned_array<uint64_t>(most_kernels);
}

void Profiler::fetch(const std::vector<const char*>& names, cudaStream_t stream) {
  uint64_t* stamps = fetched_[fetches_++ % fetched_.size()].get();
  check(cudaMemcpyAsync(stamps, stamps_.get(), names.size() * sizeof(uint64_t),
                        cudaMemcpyDeviceToHost, stream));
  passes_.push_back({names, stamps});
}

void Profiler::collect() {
  const auto& [names, stamps] = passes_.front();
  for (size_t i = 0; i + 1 < names.size(); ++i) {
    auto kernel = std::ranges::find(kernels_, names[i], &KernelProfile::name);
    if (kernel == kernels_.end()) kernel = kernels_.insert(kernel, {names[i]});
    ++kernel->launches;
    kernel->seconds += static_cast<int64_t>(stamps[i + 1] - stamps[i]) * 1e-9;
  }
  passes_.pop_front();
}

}  // namespace treadle::cuda
