#include <algorithm>

#include "backend/cpu/kernels/panel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/float_panels.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/tiling-inl.h"

HWY_BEFORE_NAMESPACE();
namespace treadle::cpu::HWY_NAMESPACE {
namespace {

using Vector = hn::Vec<Floats>;

/// A tile keeps [tokens, vectors] sums in registers, beside one input's weights and two spares.
constexpr int most_tokens(int panels) { return (kRegisters - 2) / (panels * kPanelVectors) - 1; }
constexpr int kTileTokens = std::min(8, most_tokens(1));

/// Some tokens against both panels if the registers allow, and otherwise against one.
template <int Tokens, int Panels = Tokens <= most_tokens(2) ? 2 : 1>
struct Tile {
  static constexpr int kPanels = Panels;
  static constexpr int kVectors = kPanels * kPanelVectors;

  const std::byte* panels[kPanels];
  const float* scales[kPanels];  ///< FP8 has them.
  int scale_shift;
  const float* inputs[Tokens];
  Vector sums[Tokens][kVectors];

  /// The first lane of vector `v`, where the panels have one T for each output.
  template <class T>
  HWY_INLINE const T* lanes(int v) const {
    return reinterpret_cast<const T*>(panels[v / kPanelVectors]) + v % kPanelVectors * kLanes;
  }

  /// Adds the products of input `k`; `weights(v)` gives its vector v.
  HWY_INLINE void add(ptrdiff_t k, const auto& weights) {
    if constexpr (Tokens == 1) {
      const Vector input = hn::Set(Floats(), inputs[0][k]);
      HWY_UNROLL(16)
      for (int v = 0; v < kVectors; ++v) sums[0][v] = hn::MulAdd(input, weights(v), sums[0][v]);
      return;
    }
    Vector loaded[kVectors];
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v) loaded[v] = weights(v);
    HWY_UNROLL(8)
    for (int t = 0; t < Tokens; ++t) {
      const Vector input = hn::Set(Floats(), inputs[t][k]);
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v) {
        sums[t][v] = in_register(hn::MulAdd(input, loaded[v], sums[t][v]));
      }
    }
  }
};

template <PanelFormat Format>
struct Kernel {
  static constexpr int kStepDepth = Format == PanelFormat::bf16  ? 2
                                    : Format == PanelFormat::fp8 ? 4
                                                                 : 1;
  static constexpr int kStepBytes = value_bytes(Format, kStepDepth);

  static HWY_INLINE void step(auto& tile, ptrdiff_t k) {
    if constexpr (Format == PanelFormat::f32) {
      tile.add(k,
               [&](int v) HWY_ATTR { return hn::LoadU(Floats(), tile.template lanes<float>(v)); });
    } else if constexpr (Format == PanelFormat::f16) {
      tile.add(k, [&](int v) HWY_ATTR {
        const hn::Rebind<hwy::float16_t, Floats> halves;
        return hn::PromoteTo(Floats(), hn::LoadU(halves, tile.template lanes<hwy::float16_t>(v)));
      });
    } else if constexpr (Format == PanelFormat::fp8) {
      const ptrdiff_t run = (k >> tile.scale_shift) * kPanelWidth;
      HWY_UNROLL(4)
      for (int i = 0; i < kStepDepth; ++i) {
        tile.add(k + i, [&](int v) HWY_ATTR {
          const float* const scales = tile.scales[v / kPanelVectors] + v % kPanelVectors * kLanes;
          return hn::Mul(shrunk_fp8(tile.template lanes<int8_t>(v) + i * kPanelWidth),
                         hn::LoadU(Floats(), scales + run));
        });
      }
    } else {
      const auto pairs = [&](int v) HWY_ATTR {
        return hn::LoadU(Words(), tile.template lanes<uint32_t>(v));
      };
      tile.add(k, [&](int v) HWY_ATTR { return lower_bf16(pairs(v)); });
      HWY_FENCE;  // Load the pairs again: there are no registers to keep them in.
      tile.add(k + 1, [&](int v) HWY_ATTR { return upper_bf16(pairs(v)); });
    }
  }

  template <int Tokens>
  static HWY_NOINLINE void multiply(const FloatProduct& product, TilePlace place) {
    Tile<Tokens> tile;
    constexpr int kPanels = Tile<Tokens>::kPanels, kVectors = Tile<Tokens>::kVectors;
    const ptrdiff_t depth = product.depth, stride = product.sums_stride;
    Prefetcher<kStepBytes> prefetcher(product, place, product.depth / kStepDepth);
    HWY_UNROLL(8)
    for (int t = 0; t < Tokens; ++t) {
      tile.inputs[t] = product.inputs[place.first_token + t] + product.first_input;
    }
    for (int first = 0; first < 2; first += kPanels) {
      float* const sums[] = {product.sums[first] + place.first_token * stride,
                             product.sums[1] + place.first_token * stride};
      const auto for_each_sum = [&](const auto& visit) HWY_ATTR {
        HWY_UNROLL(32)
        for (int i = 0; i < Tokens * kVectors; ++i) {
          const int t = i / kVectors, v = i % kVectors;
          visit(tile.sums[t][v], sums[v / kPanelVectors] + t * stride + v % kPanelVectors * kLanes);
        }
      };
      for_each_sum([&](Vector& sum, const float* stored) HWY_ATTR {
        sum = product.accumulate ? hn::LoadU(Floats(), stored) : hn::Zero(Floats());
      });
      HWY_UNROLL(2)
      for (int p = 0; p < kPanels; ++p) {
        tile.panels[p] = product.panels[first + p];
        if constexpr (Format == PanelFormat::fp8) {
          const Factors scales = product.layout.factors[PanelLayout::scales];
          tile.scales[p] = reinterpret_cast<const float*>(tile.panels[p]);
          tile.scale_shift = scales.shift;
          tile.panels[p] += scales.runs(product.depth) * sizeof(float) * kPanelWidth;
        }
      }
      for (ptrdiff_t k = 0; k < depth; k += kStepDepth) {
        step(tile, k);
        HWY_UNROLL(2)
        for (const std::byte*& panel : tile.panels) {
          prefetcher.step();
          panel += kStepBytes;
        }
      }
      for_each_sum([](Vector sum, float* stored) HWY_ATTR { hn::StoreU(sum, Floats(), stored); });
    }
  }

  static HWY_NOINLINE void stream(const TokenProduct& product) {
    const Streams<kStreams> streams{product.run_panels};
    const ptrdiff_t depth = product.depth;
    for (int turn = 0; turn < streams.turns(); ++turn) {
      Tile<1, kStreams> tile;
      tile.inputs[0] = product.input;
      HWY_UNROLL(16)
      for (Vector& sum : tile.sums[0]) sum = hn::Zero(Floats());
      HWY_UNROLL(4)
      for (int p = 0; p < kStreams; ++p) {
        tile.panels[p] = product.runs[p % 2] + streams.panel(turn, p) * value_bytes(Format, depth);
      }
      for (ptrdiff_t k = 0; k < depth; k += kStepDepth) {
        step(tile, k);
        HWY_UNROLL(4)
        for (const std::byte*& panel : tile.panels) {
          hwy::Prefetch(panel + kFetchAhead);
          panel += kStepBytes;
        }
      }
      HWY_UNROLL(16)
      for (int v = 0; v < kStreams * kPanelVectors; ++v) {
        const int p = v / kPanelVectors,
                  panel = p % 2 * product.run_panels + streams.panel(turn, p);
        hn::StoreU(tile.sums[0][v], Floats(),
                   product.sums + panel * kPanelWidth + v % kPanelVectors * kLanes);
      }
    }
  }
};

/// Many tokens share one decoding of FP8, and do the same arithmetic.
HWY_NOINLINE void widen_and_multiply(const FloatProduct& product) {
  constexpr int kDepth = 128;  // Half of L1.
  const Factors scales = product.layout.factors[PanelLayout::scales];
  alignas(kCacheLine) float wide[2][kDepth][kPanelWidth];
  FloatProduct part = product;
  part.panels = {reinterpret_cast<std::byte*>(wide[0]), reinterpret_cast<std::byte*>(wide[1])};
  part.next = {};
  for (int first = 0; first < product.depth; first += kDepth, part.accumulate = true) {
    part.depth = std::min(kDepth, product.depth - first);
    part.first_input = product.first_input + first;
    for (int p = 0; p < 2; ++p) {
      const auto* const factors = reinterpret_cast<const float*>(product.panels[p]);
      const auto* values =
          reinterpret_cast<const int8_t*>(factors + scales.runs(product.depth) * kPanelWidth) +
          first * kPanelWidth;
      for (int k = 0; k < part.depth; ++k, values += kPanelWidth) {
        const float* const run = factors + ((first + k) >> scales.shift) * kPanelWidth;
        HWY_UNROLL(4)
        for (int i = 0; i < kPanelWidth; i += kLanes) {
          hn::Store(hn::Mul(shrunk_fp8(values + i), hn::LoadU(Floats(), run + i)), Floats(),
                    wide[p][k] + i);
        }
      }
    }
    multiply_tiles<Kernel<PanelFormat::f32>, kTileTokens>(static_cast<int>(part.inputs.size()),
                                                          part);
  }
}

void stream_float_panels(const TokenProduct& product) {
  if (product.format == PanelFormat::bf16) return Kernel<PanelFormat::bf16>::stream(product);
  if (product.format == PanelFormat::f16) return Kernel<PanelFormat::f16>::stream(product);
  Kernel<PanelFormat::f32>::stream(product);
}

void multiply_float_panels(const FloatProduct& product) {
  const int tokens = static_cast<int>(product.inputs.size());
  if (product.layout.format == PanelFormat::bf16) {
    multiply_tiles<Kernel<PanelFormat::bf16>, kTileTokens>(tokens, product);
  } else if (product.layout.format == PanelFormat::f16) {
    multiply_tiles<Kernel<PanelFormat::f16>, kTileTokens>(tokens, product);
  } else if (product.layout.format == PanelFormat::fp8) {
    if (tokens > kTileTokens) return widen_and_multiply(product);
    multiply_tiles<Kernel<PanelFormat::fp8>, kTileTokens>(tokens, product);
  } else {
    multiply_tiles<Kernel<PanelFormat::f32>, kTileTokens>(tokens, product);
  }
}

const char* simd_target() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace treadle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace treadle::cpu {

HWY_EXPORT(multiply_float_panels);
HWY_EXPORT(stream_float_panels);
HWY_EXPORT(simd_target);

void multiply_panels(const FloatProduct& product) {
  HWY_DYNAMIC_DISPATCH(multiply_float_panels)(product);
}
void multiply_panels(const TokenProduct& product) {
  HWY_DYNAMIC_DISPATCH(stream_float_panels)(product);
}
const char* simd_target() { return HWY_DYNAMIC_DISPATCH(simd_target)(); }

}  // namespace treadle::cpu
#endif
