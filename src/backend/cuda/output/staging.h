#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

#include "backend/cuda/runtime/device.h"
#include "base/integers.h"

namespace treadle::cuda {

/// Pinned copies of the inputs that few steps have, and whose worst case is too large to reserve.
/// It allocates only when a step needs more than any before it.
class Staging {
 public:
  /// The copy lasts until `clear`.
  template <class T>
  std::span<const T> add(std::span<const T> values) {
    if (values.empty()) return {};
    const size_t bytes = round_up(values.size_bytes(), alignof(std::max_align_t));
    if (used_ + bytes > capacity_) {
      capacity_ = std::max({kLeast, 2 * capacity_, bytes});
      buffers_.push_back(make_pinned_array<std::byte>(capacity_));
      used_ = 0;
    }
    void* copy = std::memcpy(&buffers_.back()[used_], values.data(), values.size_bytes());
    used_ += bytes;
    return {static_cast<const T*>(copy), values.size()};
  }

  void clear() { used_ = 0; }

 private:
  static constexpr size_t kLeast = 1 << 20;

  // Outgrown buffers are kept, since freeing one would wait for the device.
  std::vector<PinnedArray<std::byte>> buffers_;
  size_t capacity_ = 0;  // Of the last buffer.
  size_t used_ = 0;
};

}  // namespace treadle::cuda
