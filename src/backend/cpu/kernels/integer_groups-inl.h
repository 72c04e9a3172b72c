// How a group of integer weights meets a group of inputs. It is compiled once for each SIMD target.

#if defined(TREADLE_CPU_INTEGER_GROUPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TREADLE_CPU_INTEGER_GROUPS_INL_H
#undef TREADLE_CPU_INTEGER_GROUPS_INL_H
#else
#define TREADLE_CPU_INTEGER_GROUPS_INL_H
#endif

#include <bit>

#include "backend/cpu/kernels/integer_tiles.h"
#include "backend/cpu/kernels/tiling-inl.h"

HWY_BEFORE_NAMESPACE();
namespace treadle::cpu::HWY_NAMESPACE {

using Ints = hn::RebindToSigned<Floats>;
using Shorts = hn::Repartition<int16_t, Floats>;
using SignedBytes = hn::Repartition<int8_t, Floats>;
using Bytes = hn::Repartition<uint8_t, Floats>;

/// How a word of weights and a word of inputs add to an output's word of sums.
enum class Dot {
  quads,        ///< Four bytes of each, into 32 bits: VNNI and Arm.
  byte_pairs,   ///< Twice two bytes of each, into twice 16 bits.
  short_pairs,  ///< Two 16-bit integers of each, into 32 bits. Whole bytes would overflow the
                ///< above.
};

template <PanelFormat Format>
struct Code {
  static constexpr PanelFormat kFormat = Format;
  static constexpr bool kWhole = Format == PanelFormat::int8;
  static constexpr Dot kDot = !HWY_ARCH_X86 || HWY_TARGET <= HWY_AVX3_DL ? Dot::quads
                              : kWhole                                   ? Dot::short_pairs
                                                                         : Dot::byte_pairs;
  static constexpr int kWords = kGroupDepth / (kDot == Dot::short_pairs ? 2 : 4);
  static constexpr float kLargestInput = kDot == Dot::short_pairs ? 32767 : 127;
  /// A group's parts, each of which can have factors of its own.
  static constexpr int kUnits = Format == PanelFormat::int6 ? 2 : 1;
  static constexpr int kUnitDepth = kGroupDepth / kUnits;

  /// x86 wants bytes of weights unsigned, so they are this much too large, and a sum starts from
  /// what cancels that. Sums of 16 bits may wrap on the way, but end within 16 * 16 * 127 of zero.
  static constexpr int kBias = Format == PanelFormat::mxfp4 ? 16
                               : !kWhole || (HWY_ARCH_X86 && kDot == Dot::quads)
                                   ? middle_value(Format)
                                   : 0;

  using Inputs = RoundedGroup<kUnits, kWords>;

  /// A group as it is stored. `word(i, v)` is vector v of the weights that meet `Inputs::words[i]`.
  struct Packed {
    uint8_t lines[value_bytes(Format, kGroupDepth) / kLineBytes][kLineBytes];

    HWY_INLINE hn::Vec<Bytes> line(int i, int v) const {
      return hn::LoadU(Bytes(), lines[i] + 4 * v * kLanes);
    }

    /// The bits of each byte from `from` on, moved to `to`, with others around them.
    static HWY_INLINE hn::Vec<Bytes> move(hn::Vec<Bytes> bytes, int from, int to) {
      const auto words = hn::BitCast(Words(), bytes);
      return hn::BitCast(Bytes(), from > to ? hn::ShiftRightSame(words, from - to)
                                            : hn::ShiftLeftSame(words, to - from));
    }

    HWY_INLINE hn::Vec<Ints> word(int i, int v) const {
      if constexpr (kDot == Dot::short_pairs) {
        const auto quad = hn::BitCast(SignedBytes(), line(i / 2, v));
        return hn::BitCast(
            Ints(), i % 2 ? hn::PromoteOddTo(Shorts(), quad) : hn::PromoteEvenTo(Shorts(), quad));
      } else if constexpr (kWhole) {
        return hn::BitCast(Ints(), hn::Xor(line(i, v), hn::Set(Bytes(), kBias)));
      } else {
        auto quad = hn::And(move(line(i / 2, v), i % 2 * 4, 0), hn::Set(Bytes(), 15));
        if constexpr (Format == PanelFormat::mxfp4) {
          const auto doubled = hn::Dup128VecFromValues(Bytes(), 16, 17, 18, 19, 20, 22, 24, 28, 16,
                                                       15, 14, 13, 12, 10, 8, 4);
          quad = hn::TableLookupBytes(doubled, quad);
        } else if constexpr (Format == PanelFormat::int5) {
          quad = hn::OrAnd(quad, move(line(4, v), i, 4), hn::Set(Bytes(), 0x10));
        } else if constexpr (Format == PanelFormat::int6) {
          quad = hn::OrAnd(quad, move(line(4 + i / 4, v), i % 4 * 2, 4), hn::Set(Bytes(), 0x30));
        }
        return hn::BitCast(Ints(), quad);
      }
    }
  };

  /// The same, decoded for many tokens to share.
  struct alignas(kCacheLine) Wide {
    int32_t words[kWords][kPanelWidth];

    /// Tiles take signed bytes, without the bias.
    template <bool Signed>
    HWY_INLINE void assign(const Packed& stored) {
      for (int v = 0; v < kPanelVectors; ++v) {
        hn::Vec<Ints> decoded[kWords];
        HWY_UNROLL(16)
        for (int i = 0; i < kWords; ++i) {
          const auto bytes = hn::BitCast(Bytes(), stored.word(i, v));
          decoded[i] =
              hn::BitCast(Ints(), Signed ? hn::Sub(bytes, hn::Set(Bytes(), kBias)) : bytes);
        }
        HWY_UNROLL(16)
        for (int i = 0; i < kWords; ++i) hn::Store(decoded[i], Ints(), words[i] + v * kLanes);
      }
    }
    HWY_INLINE hn::Vec<Ints> word(int i, int v) const {
      return hn::Load(Ints(), words[i] + v * kLanes);
    }
  };

  static HWY_INLINE hn::Vec<Ints> add(hn::Vec<Ints> sums, hn::Vec<Ints> weights,
                                      hn::Vec<Ints> inputs) {
    if constexpr (kDot == Dot::quads) {
      const std::conditional_t<HWY_ARCH_X86, Bytes, SignedBytes> bytes;
      return hn::SumOfMulQuadAccumulate(Ints(), hn::BitCast(bytes, weights),
                                        hn::BitCast(SignedBytes(), inputs), sums);
    } else if constexpr (kDot == Dot::byte_pairs) {
      const auto products = hn::SatWidenMulPairwiseAdd(Shorts(), hn::BitCast(Bytes(), weights),
                                                       hn::BitCast(SignedBytes(), inputs));
      return hn::BitCast(Ints(), hn::Add(hn::BitCast(Shorts(), sums), products));
    } else {
      return hn::Add(sums, hn::WidenMulPairwiseAdd(Ints(), hn::BitCast(Shorts(), weights),
                                                   hn::BitCast(Shorts(), inputs)));
    }
  }

  static HWY_INLINE hn::Vec<Floats> total(hn::Vec<Ints> sums) {
    if constexpr (kDot == Dot::byte_pairs) {
      sums = hn::WidenMulPairwiseAdd(Ints(), hn::BitCast(Shorts(), sums), hn::Set(Shorts(), 1));
    }
    return hn::ConvertTo(Floats(), sums);
  }

  /// Rounds a group's inputs. If there is a `remainder`, which may be `x`, it gets what was lost.
  static HWY_INLINE void round(const float* x, Inputs& out, float* remainder) {
    const hn::Full128<int32_t> ints;
    const hn::Full128<int16_t> shorts;
    const hn::Full128<int8_t> bytes;

    // As integers, sizes keep their order and NaN is the largest. The floor avoids subnormals.
    auto peaks = hn::Set(Ints(), std::bit_cast<int32_t>(0x1p-60f));
    HWY_UNROLL(8)
    for (int k = 0; k < kGroupDepth; k += kLanes) {
      peaks = hn::Max(peaks, hn::BitCast(Ints(), hn::Abs(hn::LoadU(Floats(), x + k))));
    }
    const auto peak = std::bit_cast<float>(hn::ReduceMax(Ints(), peaks));
    const float step = peak * (1 / kLargestInput);
    alignas(kCacheLine) int32_t rounded[kGroupDepth];
    const auto factor = hn::Set(Floats(), kLargestInput / peak);
    HWY_UNROLL(8)
    for (int k = 0; k < kGroupDepth; k += kLanes) {
      const auto input = hn::LoadU(Floats(), x + k);
      const auto steps = hn::NearestInt(hn::Mul(input, factor));
      hn::Store(steps, Ints(), rounded + k);
      if (!remainder) continue;
      hn::StoreU(hn::NegMulAdd(hn::ConvertTo(Floats(), steps), hn::Set(Floats(), step), input),
                 Floats(), remainder + k);
    }
    out.scale = Format == PanelFormat::mxfp4 ? step / 2 : step;

    // Weights that are split into odd and even ones need their inputs in that order.
    const auto order =
        kDot == Dot::short_pairs
            ? hn::Dup128VecFromValues(bytes, 0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15)
            : hn::Dup128VecFromValues(bytes, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    HWY_UNROLL(2)
    for (int unit = 0; unit < kUnits; ++unit) {
      auto sums = hn::Zero(ints);
      auto pair_sums = hn::Zero(shorts);
      HWY_UNROLL(2)
      for (int k = unit * kUnitDepth; k < (unit + 1) * kUnitDepth; k += 16) {
        const auto eight = [&](int first) HWY_ATTR {
          const auto a = hn::Load(ints, rounded + first), b = hn::Load(ints, rounded + first + 4);
          sums = hn::Add(sums, hn::Add(a, b));
          return hn::OrderedDemote2To(shorts, a, b);
        };
        const auto low = eight(k), high = eight(k + 8);
        if constexpr (kDot == Dot::short_pairs) {
          hn::StoreU(hn::BitCast(ints, hn::TableLookupBytes(low, order)), ints, out.words + k / 2);
          hn::StoreU(hn::BitCast(ints, hn::TableLookupBytes(high, order)), ints,
                     out.words + k / 2 + 4);
        } else {
          auto quads = hn::OrderedDemote2To(bytes, low, high);
          if (Format == PanelFormat::mxfp4) quads = hn::TableLookupBytes(quads, order);
          hn::StoreU(hn::BitCast(ints, quads), ints, out.words + k / 4);
          pair_sums = hn::Add(pair_sums, hn::SumsOf2(quads));
        }
      }
      const int32_t sum = hn::ReduceSum(ints, sums);
      out.sums[unit] = static_cast<float>(sum) * step;
      if constexpr (kDot == Dot::byte_pairs) {
        const auto turned = hn::Reverse(ints, hn::BitCast(ints, pair_sums));
        pair_sums = hn::Add(pair_sums, hn::BitCast(shorts, turned));
        const auto swapped = hn::Reverse2(ints, hn::BitCast(ints, pair_sums));
        pair_sums = hn::Add(pair_sums, hn::BitCast(shorts, swapped));
        out.starts[unit] =
            hn::GetLane(hn::BitCast(ints, hn::Mul(pair_sums, hn::Set(shorts, -kBias))));
      } else {
        out.starts[unit] = static_cast<int32_t>(int64_t{-kBias} * sum);
      }
    }
  }
};

}  // namespace treadle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
