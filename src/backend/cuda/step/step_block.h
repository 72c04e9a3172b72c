#pragma once

#include <cstring>
#include <span>
#include <vector>

#include "backend/cuda/kernels/arrays.h"
#include "base/integers.h"

namespace treadle::cuda {

/// Packs a step's arrays into one block, which goes to the device in one copy.
class StepBlock {
 public:
  /// Empties the block, and leaves room for the extents of this many arrays.
  void reset(int arrays) { bytes_.assign(round_up(arrays * sizeof(Extent), kAlignment), {}); }

  template <class T>
  void put(int index, const std::vector<T>& values) {
    const Extent extent{static_cast<int>(bytes_.size()), static_cast<int>(values.size())};
    std::memcpy(bytes_.data() + index * sizeof(Extent), &extent, sizeof extent);
    const auto added = std::as_bytes(std::span(values));
    bytes_.insert(bytes_.end(), added.begin(), added.end());
    bytes_.resize(round_up(bytes_.size(), kAlignment));
  }

  std::span<const std::byte> bytes() const { return bytes_; }

  static constexpr size_t kAlignment = 16;

 private:
  std::vector<std::byte> bytes_;
};

}  // namespace treadle::cuda
