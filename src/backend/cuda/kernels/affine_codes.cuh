#pragma once

// The codes of an affine unit. A lane has four words at 16 times its number, and after all those,
// two more for 6 bits or four for 8. As in a BF16 register, a word's halves are adjacent columns.

#include <type_traits>

#include "backend/cuda/kernels/arrays.h"
#include "backend/cuda/kernels/ptx.cuh"

namespace treadle::cuda {

__device__ constexpr int lane_words(Codes codes) { return code_bytes(codes) / 32 / 4; }

__device__ inline int word_offset(Codes codes, int lane, int word) {
  return 4 * (word < 4 ? 4 * lane + word : 128 + (lane_words(codes) - 4) * lane + word - 4);
}

/// Of the scales of a lane's two rows, which their offsets follow.
__device__ inline int terms_offset(Codes codes, int lane, int group) {
  return code_bytes(codes) + group * kGroupBytes + lane / 4 * 8;
}

/// Calls `put(word, bits)` with the parts of a register's two codes, which are signed integers or
/// E4M3 bytes.
template <class Put>
__device__ inline void encode(Codes codes, const FragmentPlace& at, int low, int high, Put put) {
  const auto both = [&](int bias, int shift, int mask) {
    return uint32_t((low + bias) >> shift & mask) | uint32_t((high + bias) >> shift & mask) << 16;
  };
  if (codes == Codes::int4) {
    const auto half = [](int code) { return code < 0 ? 0x8000U | ~code << 4 : code << 4; };
    const uint32_t bits = half(low) | half(high) << 16;
    put(at.product, __funnelshift_r(bits, bits, 4 * at.index));
  } else if (codes == Codes::int6) {
    put(at.product, both(32, 0, 15) << 4 * at.index);
    put(4 + at.product / 2, both(32, 4, 3) << (at.product % 2 * 8 + at.index * 2));
  } else {
    put(2 * at.product + at.index / 2, both(0, 0, 255) << at.index % 2 * 8);
  }
}

/// A register's two codes, exactly. An integer is put in the fraction of 128, whose unit is 1. But
/// a 4-bit one plus a half is a sign and an odd subnormal number, which needs no subtraction.
template <Codes kCodes, class Words>
__device__ inline __nv_bfloat162 decode_codes(const Words& words, int product, int index) {
  constexpr uint32_t k128 = 0x43004300;
  const auto less = [](uint32_t a, uint32_t b) { return __hsub2(as_bf16(a), as_bf16(b)); };
  if constexpr (kCodes == Codes::int4) {
    const uint32_t word = words[product];
    return as_bf16(and_or(__funnelshift_l(word, word, 4 * index), 0x80708070, 0x00080008));
  } else if constexpr (kCodes == Codes::int6) {
    const int shift = product % 2 * 8 + index * 2 - 4;
    const uint32_t tops = words[4 + product / 2];
    const uint32_t low = and_or(words[product] >> 4 * index, 0x000f000f, k128);
    return less(and_or(shift < 0 ? tops << -shift : tops >> shift, 0x00300030, low),
                k128 | 0x00200020);
  } else if constexpr (kCodes == Codes::int8) {
    // The sign bit turns 128 into 256.
    const uint32_t word = words[2 * product + index / 2] >> index % 2 * 8;
    return less(and_or(word, 0x007f007f, k128), and_or(word, 0x00800080, k128));
  } else {
    const uint32_t word = extend_bytes(words[2 * product + index / 2], index % 2);
    return as_bf16(word << 4 & 0x87f087f0);
  }
}

/// `terms` are the scales and the offsets, with the even row in their low halves.
template <Codes kCodes, class Words>
__device__ inline uint32_t decode_affine(const Words& words, int product, int index, uint2 terms) {
  const auto own = [&](uint32_t both) {
    return index % 2 ? __high2bfloat162(as_bf16(both)) : __low2bfloat162(as_bf16(both));
  };
  const __nv_bfloat162 codes = decode_codes<kCodes>(words, product, index);
  const __nv_bfloat162 weights = kCodes == Codes::fp8 ? __hmul2(codes, own(terms.x))
                                                      : __hfma2(codes, own(terms.x), own(terms.y));
  return reinterpret_cast<const uint32_t&>(weights);
}

/// Calls `work` with the codes as a compile-time constant.
template <class Work>
__device__ __forceinline__ auto with_codes(Codes codes, Work work) {
  if (codes == Codes::int4) return work(std::integral_constant<Codes, Codes::int4>{});
  if (codes == Codes::fp8) return work(std::integral_constant<Codes, Codes::fp8>{});
  if (codes == Codes::int8) return work(std::integral_constant<Codes, Codes::int8>{});
  return work(std::integral_constant<Codes, Codes::int6>{});
}

/// Columns `column` and `column + 1` of a BF16 or affine matrix, as BF16. `column` is even.
__device__ inline uint32_t weight_pair(const PackedMatrix& matrix, int row, int column) {
  if (matrix.format == WeightFormat::bf16) return __ldg(matrix.pair(row, column));
  struct Words {
    const std::byte* unit;
    Codes codes;
    int lane;

    __device__ uint32_t operator[](int word) const {
      return __ldg(reinterpret_cast<const uint32_t*>(unit + word_offset(codes, lane, word)));
    }
  };
  const FragmentPlace at(row, column);
  const std::byte* unit = matrix.unit<WeightFormat::affine>(row / kTileRows, column / kSlabColumns);
  const uint2 terms = __ldg(reinterpret_cast<const uint2*>(
      unit + terms_offset(matrix.codes, at.lane, at.product * matrix.groups / 4)));
  const uint32_t pair = with_codes(matrix.codes, [&](auto codes) {
    return decode_affine<codes()>(Words{unit, codes(), at.lane}, at.product, at.index, terms);
  });
  return multiply_bf16(pair, __float2bfloat162_rn(1LL << kWeightShift));
}

}  // namespace treadle::cuda
