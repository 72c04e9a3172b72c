#include "format/tensor.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>

#include "base/error.h"

namespace treadle {
namespace {

/// Without the processor's help, converting a half takes a call into the compiler's library.
const std::vector<float>& every_half() {
  static const std::vector<float> table = [] {
    std::vector<float> floats(1 << 16);
    for (size_t bits = 0; bits < floats.size(); ++bits) {
      floats[bits] = std::bit_cast<_Float16>(static_cast<uint16_t>(bits));
    }
    return floats;
  }();
  return table;
}

}  // namespace

size_t Tensor::element_count() const {
  return std::reduce(shape.begin(), shape.end(), size_t{1}, std::multiplies<size_t>());
}

std::vector<float> Tensor::to_floats() const {
  std::vector<float> floats(element_count());
  read_floats(0, floats);
  return floats;
}

void Tensor::read_floats(size_t first, std::span<float> out) const {
  if (dtype == DType::f32) return data->read(first * sizeof(float), std::as_writable_bytes(out));
  if (dtype == DType::u8) fail("tensor {}: expected floating-point values, found bytes", name);
  std::vector<uint16_t> stored(out.size());
  data->read(first * sizeof(uint16_t), std::as_writable_bytes(std::span(stored)));
  if (dtype == DType::f16) {
    std::ranges::transform(stored, out.begin(),
                           [&table = every_half()](uint16_t bits) { return table[bits]; });
  } else {
    std::ranges::transform(stored, out.begin(), [](uint16_t bits) { return float{Bf16{bits}}; });
  }
}

}  // namespace treadle
