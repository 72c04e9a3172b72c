#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace treadle {

enum class DType { f32, f16, bf16, u8 };

constexpr size_t size_of(DType dtype) {
  return dtype == DType::f32 ? 4 : dtype == DType::u8 ? 1 : 2;
}

/// Where a tensor's bytes come from: a file, or a seeded generator. Safe to read from many threads.
class TensorData {
 public:
  virtual ~TensorData() = default;
  virtual void read(size_t offset, std::span<std::byte> out) const = 0;
};

/// A row-major array in a checkpoint. Cheap to copy: nothing is read until a back end asks.
struct Tensor {
  std::string name;
  DType dtype = DType::bf16;
  std::vector<int64_t> shape;
  std::shared_ptr<const TensorData> data;

  size_t element_count() const;
  size_t byte_count() const { return element_count() * size_of(dtype); }

  /// Every element of a floating-point tensor, widened. For norms, biases and other small tensors.
  std::vector<float> to_floats() const;
  /// The same for the elements from `first` on.
  void read_floats(size_t first, std::span<float> out) const;
};

}  // namespace treadle
