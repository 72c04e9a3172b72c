#include "format/packed_words.h"

#include <cstring>

#include "base/integers.h"
#include "format/tensor_views.h"

namespace treadle {
namespace {

void unpack_columns(const TensorData& words, int bits, size_t first_value,
                    std::span<std::byte> out) {
  if (bits == 8) return words.read(first_value, out);
  std::vector<std::byte> pairs(out.size() / 2);
  words.read(first_value / 2, pairs);
  const std::span<const std::byte> in = pairs;
  for (size_t i = 0; i < in.size(); ++i) {
    out[2 * i] = in[i] & std::byte{15};
    out[2 * i + 1] = in[i] >> 4;
  }
}

void unpack_rows(const TensorData& words, Packing packing, size_t width, size_t first,
                 std::span<std::byte> out) {
  const size_t per_word = 32 / packing.bits, end = first + out.size() / width;
  std::vector<uint32_t> staged((ceil_div(end, per_word) - first / per_word) * width);
  words.read(first / per_word * width * 4, std::as_writable_bytes(std::span(staged)));
  const uint32_t mask = (1U << packing.bits) - 1;
  const uint32_t excess = packing.excess * (~0U / mask);
  for (size_t row = first; row < end; ++row) {
    const size_t place = row % per_word;
    const size_t field = packing.fields == Packing::awq_rows ? place / 2 + place % 2 * 4 : place;
    const auto shift = static_cast<uint32_t>(field * packing.bits);
    const uint32_t* in = &staged[(row / per_word - first / per_word) * width];
    std::byte* values = &out[(row - first) * width];
    for (size_t i = 0; i < width; ++i)
      values[i] = static_cast<std::byte>((in[i] + excess) >> shift & mask);
  }
}

}  // namespace

std::vector<int64_t> Packing::word_shape(int64_t height, int64_t width) const {
  int64_t& packed = fields == columns ? width : height;
  packed = ceil_div(packed * bits, 32);
  return transposed ? std::vector{width, height} : std::vector{height, width};
}

Tensor unpack_words(const Tensor& words, int64_t height, int64_t width, Packing packing) {
  // Views move an element's bytes without looking at them, so words can pass for floats.
  const Tensor stored{words.name, DType::f32, packing.word_shape(height, width), words.data};
  auto reader = [data = packing.transposed ? transposed(stored).data : stored.data, width, packing](
                    size_t first, std::span<std::byte> out) {
    if (packing.fields != Packing::columns) return unpack_rows(*data, packing, width, first, out);
    unpack_columns(*data, packing.bits, first * width, out);
  };
  return computed(words.name, DType::u8, {height, width}, std::move(reader));
}

}  // namespace treadle
