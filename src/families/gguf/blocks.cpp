#include "families/gguf/blocks.h"

#include <cstring>
#include <memory>

#include "format/tensor_views.h"

namespace treadle::families::gguf {
namespace {

// A part is a function from a stored block to its share of one of the matrix's tensors.
using In = const uint8_t* __restrict;
using Out = uint8_t* __restrict;

/// Bytes that are used as they are: an F16 scale, for one.
template <int kStart, int kBytes = 2>
void copy(In block, Out out) {
  std::memcpy(out, block + kStart, kBytes);
}

/// Q4_1 and Q5_1 add their F16 minimum, where a `Matrix` subtracts an offset.
void negated_minimum(In block, Out out) {
  out[0] = block[2];
  out[1] = block[3] ^ 0x80;
}

/// The low nibbles of `kBytes` bytes, and then the high ones.
template <int kStart, int kBytes = 16>
void nibbles(In block, Out out) {
  for (int i = 0; i < kBytes; ++i) {
    out[i] = block[kStart + i] & 15;
    out[kBytes + i] = block[kStart + i] >> 4;
  }
}

/// The fifth bits of 32 values, and then their nibbles.
template <int kStart>
void five_bits(In block, Out out) {
  nibbles<kStart + 4>(block, out);
  for (int byte = 0; byte < 4; ++byte) {
    // Copies the byte eight times, keeps bit i of copy i, and carries that up to a fixed place.
    const uint64_t apart = block[kStart + byte] * 0x0101010101010101ULL & 0x8040201008040201;
    uint64_t values = 0;
    std::memcpy(&values, out + 8 * byte, 8);
    values |= (apart + 0x7f7f7f7f7f7f7f7f) >> 3 & 0x1010101010101010;
    std::memcpy(out + 8 * byte, &values, 8);
  }
}

void q8_0_values(In block, Out out) {
  for (int i = 0; i < 32; ++i) out[i] = block[2 + i] ^ 0x80;
}

/// Q4_K and Q5_K hold eight 6-bit multipliers and eight for the offset in 12 bytes. The first four
/// of each have a byte, whose top bits belong to the last four.
template <int kWhich>
void six_bit_multipliers(In block, Out out) {
  for (int i = 0; i < 4; ++i) {
    const uint8_t byte = block[4 + 4 * kWhich + i];
    out[i] = byte & 63;
    out[4 + i] = (block[12 + i] >> 4 * kWhich & 15) | (byte >> 6 << 4);
  }
}

template <int kStart>
void k_nibbles(In block, Out out) {
  for (int pair = 0; pair < 4; ++pair) nibbles<kStart, 32>(block + 32 * pair, out + 64 * pair);
}

void q5_k_values(In block, Out out) {
  k_nibbles<48>(block, out);
  for (int group = 0; group < 8; ++group) {
    for (int i = 0; i < 32; ++i) out[32 * group + i] |= (block[16 + i] >> group & 1) << 4;
  }
}

void q6_k_values(In block, Out out) {
  for (int half = 0; half < 2; ++half) {
    nibbles<0, 64>(block + 64 * half, out + 128 * half);
    for (int quarter = 0; quarter < 4; ++quarter) {
      for (int i = 0; i < 32; ++i) {
        out[128 * half + 32 * quarter + i] |= (block[128 + 32 * half + i] >> 2 * quarter & 3) << 4;
      }
    }
  }
}

/// Here a byte holds values i and i + 16, and in a `Matrix` neighbours.
void mxfp4_values(In block, Out out) {
  for (int i = 0; i < 8; ++i) {
    const uint8_t even = block[1 + 2 * i], odd = block[2 + 2 * i];
    out[i] = (even & 15) | odd << 4;
    out[8 + i] = even >> 4 | (odd & 0xf0);
  }
}

class Decoding {
 public:
  Decoding(const GgufTensor& tensor, int count, int rows, int columns)
      : tensor_(tensor), block_(block_of(tensor.type)), matrix_{count, rows, columns} {}

  Matrix floats(DType dtype) {
    matrix_.values = {
        tensor_.name, dtype, {matrix_.count, matrix_.rows, matrix_.columns}, tensor_.data};
    return matrix_;
  }

  Matrix mxfp4() {
    matrix_.encoding = Matrix::Encoding::mxfp4;
    matrix_.values = part<mxfp4_values>(DType::u8, 16);
    matrix_.scales = part<copy<0, 1>>(DType::u8, 1);
    return matrix_;
  }

  template <auto kValues, auto kScale = copy<0>>
  Matrix& integers(int bits, int zero) {
    matrix_.encoding = Matrix::Encoding::integers;
    matrix_.values = part<kValues>(DType::u8, block_.weights);
    matrix_.scales = part<kScale>(DType::f16, 1);
    matrix_.block = block_.weights;
    matrix_.coding = {bits, zero, 32};
    return matrix_;
  }

  template <auto kValues>
  Matrix with_minimum(int bits) {
    integers<kValues>(bits, 0).coding.offsets = part<negated_minimum>(DType::f16, 1);
    return matrix_;
  }

  template <auto kValues>
  Matrix with_group_minima(int bits) {
    IntegerCoding& coding = integers<kValues>(bits, 0).coding;
    coding.multipliers = part<six_bit_multipliers<0>>(DType::u8, 8);
    coding.offsets = part<copy<2>>(DType::f16, 1);
    coding.offset_multipliers = part<six_bit_multipliers<1>>(DType::u8, 8);
    return matrix_;
  }

  Matrix q6_k() {
    IntegerCoding& coding = integers<q6_k_values, copy<208>>(6, 32).coding;
    coding.group = 16;
    coding.multipliers = part<copy<192, 16>>(DType::u8, 16);
    return matrix_;
  }

 private:
  template <auto kPart>
  Tensor part(DType dtype, int per_block) const {
    const int64_t blocks = matrix_.columns / block_.weights;
    const size_t in_bytes = block_.bytes, out_bytes = per_block * size_of(dtype);
    auto reader = [=, data = tensor_.data](size_t first, std::span<std::byte> out) {
      const size_t count = out.size() / out_bytes, in_step = in_bytes, out_step = out_bytes;
      const auto stored = std::make_unique_for_overwrite<uint8_t[]>(count * in_step);
      data->read(first * blocks * in_step,
                 std::as_writable_bytes(std::span(stored.get(), count * in_step)));
      auto* bytes = reinterpret_cast<uint8_t*>(out.data());
      for (size_t i = 0; i < count; ++i) kPart(&stored[i * in_step], bytes + i * out_step);
    };
    return computed(tensor_.name, dtype, {matrix_.count, matrix_.rows, blocks * per_block},
                    std::move(reader));
  }

  const GgufTensor& tensor_;
  GgufBlock block_;
  Matrix matrix_;
};

}  // namespace

Matrix decode(const GgufTensor& tensor, int count, int rows, int columns) {
  Decoding as(tensor, count, rows, columns);
  switch (tensor.type) {
    case GgufType::f32:
      return as.floats(DType::f32);
    case GgufType::f16:
      return as.floats(DType::f16);
    case GgufType::bf16:
      return as.floats(DType::bf16);
    case GgufType::q4_0:
      return as.integers<nibbles<2>>(4, 8);
    case GgufType::q4_1:
      return as.with_minimum<nibbles<4>>(4);
    case GgufType::q5_0:
      return as.integers<five_bits<2>>(5, 16);
    case GgufType::q5_1:
      return as.with_minimum<five_bits<4>>(5);
    case GgufType::q8_0:
      return as.integers<q8_0_values>(8, 128);
    case GgufType::q4_k:
      return as.with_group_minima<k_nibbles<16>>(4);
    case GgufType::q5_k:
      return as.with_group_minima<q5_k_values>(5);
    case GgufType::q6_k:
      return as.q6_k();
    case GgufType::mxfp4:
      break;
  }
  return as.mxfp4();
}

}  // namespace treadle::families::gguf
