#pragma once

#include <algorithm>
#include <chrono>
#include <string_view>
#include <utility>
#include <vector>

#include "exec/executor.h"

namespace treadle::cpu {

/// Counts the bytes that kernels must read, and times them while a profile is being taken.
class Meter {
 public:
  ExecutorCounters counters;

  void run(std::string_view name, int64_t bytes, const auto& kernel) {
    counters.bytes_read += bytes;
    if (!profiling_) return kernel();

    const auto start = std::chrono::steady_clock::now();
    kernel();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    auto entry = std::ranges::find(profile_, name, &KernelProfile::name);
    if (entry == profile_.end()) entry = profile_.insert(entry, {std::string(name)});
    ++entry->launches;
    entry->seconds += time.count();
    entry->bytes += bytes;
  }

  void begin_profile() {
    profile_.clear();
    profiling_ = true;
  }
  std::vector<KernelProfile> end_profile() {
    profiling_ = false;
    return std::exchange(profile_, {});
  }

 private:
  bool profiling_ = false;
  std::vector<KernelProfile> profile_;
};

}  // namespace treadle::cpu
