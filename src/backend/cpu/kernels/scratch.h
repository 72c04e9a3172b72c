#pragma once

#include <algorithm>

#include "base/machine.h"

namespace treadle::cpu {

/// Memory that a kernel keeps from call to call, and that grows when it must.
template <class T>
class Scratch {
 public:
  /// Room for `count` elements that begin a page. What it held may be lost.
  T* reserve(size_t count) {
    if (count > size_) {
      const size_t size = std::max(count, 2 * size_);
      memory_ = make_lazy_array<T>(size);
      size_ = size;
    }
    return memory_.get();
  }

 private:
  LazyArray<T> memory_;
  size_t size_ = 0;
};

}  // namespace treadle::cpu
