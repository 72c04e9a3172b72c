#pragma once

// MXFP4 as it is kept in device memory. A word holds a lane's eight weights of one 16 x 16 product:
// each half has one weight of each of the four registers.
//
// An E2M1 value whose sign is put at bit 15 of a BF16, and whose other bits at 8, 7 and 6, is the
// weight times 2^-126. So the bits are stored where few shifts and masks bring them there, and one
// multiply applies the scale.

#include "backend/cuda/kernels/affine_codes.cuh"

namespace treadle::cuda {

/// The bits that hold `nibble` for register `index`, within one half of a word.
__device__ inline uint32_t encode_mxfp4(uint32_t nibble, int index) {
  const uint32_t sign = nibble >> 3;
  const uint32_t rest = nibble & 7;
  if (index < 3) return (sign << 15 | rest << 6) >> 3 * index;
  return (rest & 1) << 14 | sign << 13 | rest >> 1 << 10;
}

/// The exponent field of the BF16 that a weight is multiplied by.
__device__ inline uint8_t encode_mxfp4_scale(int scale) { return scale + 126 - kWeightShift; }

/// `scales` has the lane's even row in its low half and its odd row in its high half.
__device__ inline uint4 decode_mxfp4(uint32_t word, uint32_t scales) {
  constexpr uint32_t kPlaces = 0x81c081c0;
  const __nv_bfloat162 both = as_bf16(scales);
  const __nv_bfloat162 even = __low2bfloat162(both);
  const __nv_bfloat162 odd = __high2bfloat162(both);
  // The fourth weight has the bits that are left. One multiply makes the three shifts it needs.
  const uint32_t last = (word >> 10 & 0x001b001b) * 0x1084 & kPlaces;
  return {multiply_bf16(word & kPlaces, even), multiply_bf16(word << 3 & kPlaces, odd),
          multiply_bf16(word << 6 & kPlaces, even), multiply_bf16(last, odd)};
}

/// Where a unit keeps the scale of one row's first or second 32 columns.
__device__ inline int mxfp4_scale_offset(int row, int half) {
  return 512 + row % kTileRows * 2 + half;
}

// A lane's part of a unit in shared memory, which gives the registers of four products. `reads` is
// a word that depends on every load.

class Bf16Unit {
 public:
  static constexpr WeightFormat kFormat = WeightFormat::bf16;
  static constexpr bool kIsInt4 = false;
  __device__ static int bytes(const PackedMatrix&) { return kBf16UnitBytes; }

  __device__ Bf16Unit(uint32_t address, const PackedMatrix&) {
#pragma unroll
    for (int k = 0; k < 4; ++k) weights_[k] = load_shared(address + k * 512 + lane_id() * 16);
  }
  __device__ uint4 operator[](int k) const { return weights_[k]; }
  __device__ uint32_t reads() const {
    return weights_[0].x ^ weights_[1].x ^ weights_[2].x ^ weights_[3].x;
  }

 private:
  uint4 weights_[4];
};

class Mxfp4Unit {
 public:
  static constexpr WeightFormat kFormat = WeightFormat::mxfp4;
  static constexpr bool kIsInt4 = false;
  __device__ static int bytes(const PackedMatrix&) { return kMxfp4UnitBytes; }

  __device__ Mxfp4Unit(uint32_t address, const PackedMatrix&)
      : words_(load_shared(address + lane_id() * 16)),
        exponents_(load_shared_word(address + mxfp4_scale_offset(lane_id() / 4 * 2, 0))) {}

  __device__ uint4 operator[](int k) const {
    const uint32_t words[] = {words_.x, words_.y, words_.z, words_.w};
    return decode_mxfp4(words[k], (k < 2 ? exponents_ << 7 : exponents_ >> 1) & 0x7f807f80);
  }
  __device__ uint32_t reads() const { return words_.x ^ exponents_; }

 private:
  uint4 words_;
  uint32_t exponents_;
};

/// Decoding 4 bits is what takes the time, so there the number of groups is a constant.
template <Codes kCodes, int kGroups = most_groups(kCodes)>
class AffineUnit {
 public:
  static constexpr WeightFormat kFormat = WeightFormat::affine;
  static constexpr bool kIsInt4 = kCodes == Codes::int4;
  __device__ static int bytes(const PackedMatrix& matrix) {
    return kIsInt4 ? affine_unit_bytes(kCodes, kGroups) : matrix.affine_bytes;
  }

  __device__ AffineUnit(uint32_t address, const PackedMatrix& matrix) {
    const auto load = [&](int word, const auto& words) {
      memcpy(words_ + word, &words, sizeof words);
    };
    const uint32_t later = address + word_offset(kCodes, lane_id(), 4);
    load(0, load_shared(address + word_offset(kCodes, lane_id(), 0)));
    if constexpr (kWords == 6) load(4, load_shared_pair(later));
    if constexpr (kWords == 8) load(4, load_shared(later));
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const uint32_t terms =
          address +
          terms_offset(kCodes, lane_id(), kIsInt4 ? i : i * unsigned(matrix.groups) / kGroups);
      terms_[i] = kCodes == Codes::fp8 ? uint2{load_shared_word(terms)} : load_shared_pair(terms);
    }
  }

  __device__ uint4 operator[](int k) const {
    const auto decode = [&](int index) {
      return decode_affine<kCodes>(words_, k, index, terms_[k * kGroups / 4]);
    };
    return {decode(0), decode(1), decode(2), decode(3)};
  }

  __device__ uint32_t reads() const {
    uint32_t word = kWords > 4 ? words_[0] ^ words_[kWords - 1] : words_[0];
#pragma unroll
    for (const uint2& terms : terms_) word ^= terms.x;
    return word;
  }

 private:
  static constexpr int kWords = lane_words(kCodes);

  uint32_t words_[kWords];
  uint2 terms_[kGroups];
};

/// Calls `work` with the identity of the class that reads a matrix's units.
template <WeightFormat kFormat, class Work>
__device__ __forceinline__ void with_unit(const PackedMatrix& matrix, Work work) {
  if constexpr (kFormat == WeightFormat::bf16) {
    work(std::type_identity<Bf16Unit>{});
  } else if constexpr (kFormat == WeightFormat::mxfp4) {
    work(std::type_identity<Mxfp4Unit>{});
  } else if (matrix.codes == Codes::int4 && matrix.groups == 1) {
    work(std::type_identity<AffineUnit<Codes::int4, 1>>{});
  } else {
    with_codes(matrix.codes, [&](auto codes) __attribute__((always_inline)) {
      work(std::type_identity<AffineUnit<codes()>>{});
    });
  }
}

}  // namespace treadle::cuda
