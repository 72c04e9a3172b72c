// What the kernels that keep a tile of sums in registers share. It is compiled once for each SIMD
// target.

#if defined(TREADLE_CPU_TILING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TREADLE_CPU_TILING_INL_H
#undef TREADLE_CPU_TILING_INL_H
#else
#define TREADLE_CPU_TILING_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <utility>

#include "backend/cpu/kernels/panel.h"
#include "base/integers.h"

HWY_BEFORE_NAMESPACE();
namespace treadle::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;

inline constexpr int kLanes = hn::MaxLanes(Floats());
inline constexpr int kRegisters = HWY_ARCH_X86 && kLanes < 16 ? 16 : 32;
inline constexpr int kCacheLine = 64;
inline constexpr int kPanelVectors = kPanelWidth / kLanes;

/// With only 16 registers GCC must be held to one for each sum, or it spills some.
template <class Vector>
HWY_INLINE Vector in_register(Vector sum) {
#if HWY_ARCH_X86
  auto raw = sum.raw;
  asm volatile("" : "+v"(raw));
  sum.raw = raw;
#endif
  return sum;
}

HWY_INLINE hn::Vec<Floats> lower_bf16(hn::Vec<Words> pairs) {
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(pairs));
}
HWY_INLINE hn::Vec<Floats> upper_bf16(hn::Vec<Words> pairs) {
  return hn::BitCast(Floats(), hn::And(pairs, hn::Set(Words(), 0xffff0000)));
}

/// A vector's worth of E4M3 numbers, over kFp8Factor.
HWY_INLINE hn::Vec<Floats> shrunk_fp8(const int8_t* stored) {
  const hn::Rebind<int16_t, Floats> shorts;
  const auto wide = hn::PromoteTo(shorts, hn::LoadU(hn::Rebind<int8_t, Floats>(), stored));
  const auto bits = hn::AndNot(hn::Set(shorts, 0x4000), hn::ShiftLeft<7>(wide));
  return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
}

/// A tile is the tokens whose sums are in registers together. This says which of a product's it is.
struct TilePlace {
  int first_token = 0;
  int index = 0;
  int count = 1;
};

/// Fetches a tile's share of the next panels. The tile reads each of its own in `steps` steps of
/// `Bytes`, and calls `step` at each. The panels take turns: two streams arrive faster than one.
template <int Bytes>
class Prefetcher {
 public:
  HWY_INLINE Prefetcher(const auto& product, TilePlace place, int steps)
      : pace_(product.next[0] ? ceil_div(Bytes, place.count) : 0) {
    const PanelPair& next = product.next[0] ? product.next : product.panels;
    one_ = next[0] + place.index * pace_ * steps;
    other_ = next[1] + place.index * pace_ * steps;
  }

  HWY_INLINE void step() {
    HWY_UNROLL(8)
    for (int line = 0; line < Bytes; line += kCacheLine) hwy::Prefetch(one_ + line);
    one_ = std::exchange(other_, one_ + pace_);
  }

 private:
  ptrdiff_t pace_;
  const std::byte *one_, *other_;
};

template <class Kernel, int MostTokens, int LeastTokens>
HWY_INLINE void multiply_tile(int tokens, const auto& product, TilePlace place) {
  if constexpr (MostTokens > LeastTokens) {
    if (tokens < MostTokens)
      return multiply_tile<Kernel, MostTokens - 1, LeastTokens>(tokens, product, place);
  }
  Kernel::template multiply<MostTokens>(product, place);
}

/// Tiles are as equal as can be, since a narrow one cannot keep the multipliers busy.
template <class Kernel, int MostTokens, int LeastTokens = 1>
HWY_INLINE void multiply_tiles(int tokens, const auto& product) {
  if (tokens <= MostTokens)
    return multiply_tile<Kernel, MostTokens, LeastTokens>(tokens, product, {});
  const int tiles = ceil_div(tokens, MostTokens);
  const int least = tokens / tiles, larger = tokens % tiles;
  for (int index = 0, first = 0; index < tiles; ++index) {
    const int count = least + (index < larger);
    multiply_tile<Kernel, MostTokens, LeastTokens>(count, product, {first, index, tiles});
    first += count;
  }
}

}  // namespace treadle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
