#include <algorithm>
#include <cstring>

#include "backend/cpu/kernels/rounded_panels.h"
#include "base/machine.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/integer_panels.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/integer_groups-inl.h"

HWY_BEFORE_NAMESPACE();
namespace treadle::cpu::HWY_NAMESPACE {
namespace {

/// A tile's sums are [tokens, vectors] registers, beside a word's weights and a few spares.
constexpr int kTilePanels = kPanelVectors == 1 ? 2 : 1;
constexpr int kTileVectors = kTilePanels * kPanelVectors;
constexpr int kTileTokens = kRegisters / 2 / kTileVectors;
/// Two small tiles multiply as they decode. More share one decoding, and do the same arithmetic.
constexpr int kSmallTileTokens = std::min(4, kTileTokens);
constexpr int kFewTokens = 2 * kSmallTileTokens;

template <class Stored>
HWY_INLINE auto load_lanes(const std::byte* array, int vector) {
  return hn::LoadU(hn::Rebind<Stored, Floats>(),
                   reinterpret_cast<const Stored*>(array) + vector * kLanes);
}

HWY_INLINE void widen(Factors factors, const std::byte* stored, int depth, Lanes* out) {
  const auto fill = [&](const auto& vector) HWY_ATTR {
    for (int run = 0; run < factors.runs(depth); ++run) {
      HWY_UNROLL(4)
      for (int v = 0; v < kPanelVectors; ++v) {
        hn::Store(vector(run * kPanelVectors + v), Floats(), out[run] + v * kLanes);
      }
    }
  };
  if (factors.type == Factors::Type::f16) {
    fill([&](int v)
             HWY_ATTR { return hn::PromoteTo(Floats(), load_lanes<hwy::float16_t>(stored, v)); });
  } else if (factors.type == Factors::Type::e8m0) {
    fill([&](int v) HWY_ATTR {
      const auto exponents = hn::PromoteTo(Words(), load_lanes<uint8_t>(stored, v));
      return hn::BitCast(Floats(), hn::ShiftLeft<23>(exponents));
    });
  } else if (factors.type == Factors::Type::bf16) {
    fill([&](int v) HWY_ATTR {
      return lower_bf16(hn::PromoteTo(Words(), load_lanes<uint16_t>(stored, v)));
    });
  } else {
    fill([&](int v) HWY_ATTR { return load_lanes<float>(stored, v); });
  }
}

/// The factors of a panel's chunk, as weight = scale * (value - the middle value) - offset.
template <class Code>
struct alignas(kCacheLine) UnitFactors {
  Lanes scales[kChunkGroups * Code::kUnits], offsets[kChunkGroups * Code::kUnits];

  static bool has_offsets(const PanelLayout& layout) {
    return layout.factors[PanelLayout::offsets] || layout.zero != middle_value(Code::kFormat);
  }

  HWY_INLINE void assign(const PanelLayout& layout, const PanelLayout::Starts& starts,
                         const std::byte* chunk, int depth) {
    const auto [scale, offset, multiplier, offset_multiplier] = layout.factors;
    const bool with_offsets = has_offsets(layout);
    if (1 << scale.shift == Code::kUnitDepth && !multiplier && !with_offsets) {
      return widen(scale, chunk, depth, scales);
    }
    alignas(kCacheLine) Lanes run_scales[kChunkGroups], run_offsets[kChunkGroups];
    widen(scale, chunk, depth, run_scales);
    if (offset) widen(offset, chunk + starts[PanelLayout::offsets], depth, run_offsets);
    const std::byte* const multipliers = chunk + starts[PanelLayout::multipliers];
    const std::byte* const offset_multipliers = chunk + starts[PanelLayout::offset_multipliers];
    const auto excess = hn::Set(Floats(), layout.zero - middle_value(Code::kFormat));

    for (int unit = 0, k = 0; k < depth; ++unit, k += Code::kUnitDepth) {
      HWY_UNROLL(4)
      for (int v = 0; v < kPanelVectors; ++v) {
        const auto product = [&](const Lanes* wide, Factors outer, const std::byte* narrow,
                                 Factors inner) HWY_ATTR {
          const auto value = hn::Load(Floats(), wide[k >> outer.shift] + v * kLanes);
          if (!inner) return value;
          const auto bytes = load_lanes<int8_t>(narrow, (k >> inner.shift) * kPanelVectors + v);
          return hn::Mul(value, hn::ConvertTo(Floats(), hn::PromoteTo(Ints(), bytes)));
        };
        const auto step = product(run_scales, scale, multipliers, multiplier);
        hn::Store(step, Floats(), scales[unit] + v * kLanes);
        if (!with_offsets) continue;
        const auto stored =
            offset ? product(run_offsets, offset, offset_multipliers, offset_multiplier)
                   : hn::Zero(Floats());
        hn::Store(hn::MulAdd(step, excess, stored), Floats(), offsets[unit] + v * kLanes);
      }
    }
  }
};

/// One chunk of a few panels, and what it multiplies and adds to.
template <class Code, class Group>
struct Chunk {
  using Inputs = typename Code::Inputs;
  static constexpr bool kWide = std::is_same_v<Group, typename Code::Wide>;
  static constexpr int kMostPanels = kWide ? 2 : kStreams;

  int panels;
  const Group* groups[kMostPanels];
  int group_count;
  const UnitFactors<Code>* factors;  ///< Of each panel.
  bool has_offsets;
  const Inputs* inputs;                 ///< [tokens, kChunkGroups]
  Lanes* totals;                        ///< [tokens, kMostPanels]
  const std::byte* ahead[kMostPanels];  ///< To fetch meanwhile.
  int pace;  ///< Bytes of each for a tile to fetch as it multiplies a group.

  /// Broadcasts it as a float, which takes no arithmetic unit on any x86 core.
  static HWY_INLINE hn::Vec<Ints> spread(int32_t word) {
    return hn::BitCast(Ints(), hn::Set(Floats(), std::bit_cast<float>(word)));
  }

  /// Calls `visit(t, v)` for each sum of a tile.
  template <int Tokens>
  static HWY_INLINE void for_each_sum(const auto& visit) {
    HWY_UNROLL(16)
    for (int i = 0; i < Tokens * kTileVectors; ++i) visit(i / kTileVectors, i % kTileVectors);
  }

  /// `first` and `last` are the same if a tile has one panel.
  template <int Tokens>
  static HWY_INLINE void add_unit(const Group& first, const Group& last, int unit,
                                  const Inputs* inputs, const float* scales, float* totals) {
    hn::Vec<Ints> sums[Tokens][kTileVectors];
    for_each_sum<Tokens>([&](int t, int v) HWY_ATTR {
      sums[t][v] = Code::kBias ? spread(inputs[t * kChunkGroups].starts[unit]) : hn::Zero(Ints());
    });
    constexpr int kUnitWords = Code::kWords / Code::kUnits;
    HWY_UNROLL(16)
    for (int i = 0; i < kUnitWords; ++i) {
      const int word = unit * kUnitWords + i;
      hn::Vec<Ints> weights[kTileVectors];
      HWY_UNROLL(4)
      for (int v = 0; v < kTileVectors; ++v) {
        weights[v] = in_register((v < kPanelVectors ? first : last).word(word, v % kPanelVectors));
      }
      for_each_sum<Tokens>([&](int t, int v) HWY_ATTR {
        const auto input = spread(inputs[t * kChunkGroups].words[word]);
        sums[t][v] = in_register(Code::add(sums[t][v], weights[v], input));
      });
    }
    hn::Vec<Floats> weight_scales[kTileVectors];
    HWY_UNROLL(4)
    for (int v = 0; v < kTileVectors; ++v) weight_scales[v] = factor(scales, v);
    auto input_scale = hn::Zero(Floats());
    for_each_sum<Tokens>([&](int t, int v) HWY_ATTR {
      if (v == 0) input_scale = hn::Set(Floats(), inputs[t * kChunkGroups].scale);
      const auto sum = hn::Mul(Code::total(sums[t][v]), input_scale);
      float* const total = totals + t * kMostPanels * kPanelWidth + v * kLanes;
      hn::Store(hn::MulAdd(sum, weight_scales[v], hn::Load(Floats(), total)), Floats(), total);
    });
  }

  /// Vector v of a tile's scales or offsets, given its first panel's.
  static HWY_INLINE hn::Vec<Floats> factor(const float* first, int v) {
    constexpr int kStride = sizeof(UnitFactors<Code>) / sizeof(float);
    return hn::Load(Floats(), first + v / kPanelVectors * kStride + v % kPanelVectors * kLanes);
  }

  template <int Tokens>
  static HWY_INLINE void subtract_offsets(const Lanes* offsets, int groups, const Inputs* inputs,
                                          float* totals) {
    hn::Vec<Floats> sums[Tokens][kTileVectors];
    for_each_sum<Tokens>([&](int t, int v) HWY_ATTR {
      sums[t][v] = hn::Load(Floats(), totals + t * kMostPanels * kPanelWidth + v * kLanes);
    });
    for (; groups > 0; --groups, ++inputs) {
      for (int unit = 0; unit < Code::kUnits; ++unit, ++offsets) {
        for_each_sum<Tokens>([&](int t, int v) HWY_ATTR {
          const auto input = hn::Set(Floats(), inputs[t * kChunkGroups].sums[unit]);
          sums[t][v] = hn::NegMulAdd(input, factor(*offsets, v), sums[t][v]);
        });
      }
    }
    for_each_sum<Tokens>([&](int t, int v) HWY_ATTR {
      hn::Store(sums[t][v], Floats(), totals + t * kMostPanels * kPanelWidth + v * kLanes);
    });
  }

  template <int Tokens>
  static HWY_NOINLINE void multiply(const Chunk& chunk, TilePlace place) {
    const Inputs* const inputs = chunk.inputs + place.first_token * kChunkGroups;
    const ptrdiff_t groups = chunk.group_count, pace = chunk.pace;
    const ptrdiff_t panels = kWide ? 2 : chunk.panels;
    const UnitFactors<Code>* const factors = chunk.factors;
    Lanes* const totals = chunk.totals + place.first_token * kMostPanels;
    ptrdiff_t fetched = place.index * groups * pace;
    for (ptrdiff_t group = 0; group < groups; ++group, fetched += pace) {
      HWY_UNROLL(1)
      for (ptrdiff_t p = 0; p < panels; p += kTilePanels) {
        HWY_UNROLL(2)
        for (int i = 0; i < kTilePanels; ++i) {
          const std::byte* const ahead = chunk.ahead[p + i] + fetched;
          HWY_UNROLL(1)
          for (ptrdiff_t at = 0; at < pace; at += kCacheLine) hwy::Prefetch(ahead + at);
        }
        HWY_UNROLL(2)
        for (int unit = 0; unit < Code::kUnits; ++unit) {
          add_unit<Tokens>(chunk.groups[p][group], chunk.groups[p + kTilePanels - 1][group], unit,
                           inputs + group, factors[p].scales[group * Code::kUnits + unit],
                           totals[p]);
        }
      }
    }
    if (!chunk.has_offsets) return;
    HWY_UNROLL(1)
    for (ptrdiff_t p = 0; p < panels; p += kTilePanels) {
      subtract_offsets<Tokens>(factors[p].offsets, groups, inputs, totals[p]);
    }
  }
};

template <class Code>
typename Code::Inputs* groups_of(const RoundedInputs& rounded, int chunk, int term, int token) {
  static_assert(sizeof(typename Code::Inputs) <= RoundedInputs::kMostGroupBytes);
  return reinterpret_cast<typename Code::Inputs*>(rounded.data) +
         (size_t(chunk * rounded.terms + term) * rounded.tokens + token) * kChunkGroups;
}

// The weights are read once and in order. A chunk of them and the totals stay in L1, while the
// tokens' inputs pass from L2.
template <class Code, class Group, int MostTokens, bool OnTiles = false>
HWY_NOINLINE void multiply_runs(const RoundedProduct& product) {
  using Packed = typename Code::Packed;
  constexpr bool kWidens = Chunk<Code, Group>::kWide;
  constexpr int kPanels = Chunk<Code, Group>::kMostPanels;
  constexpr int kLeastTokens =
      kWidens ? (kFewTokens + 1) / ceil_div(kFewTokens + 1, MostTokens) : 1;
  const PanelLayout layout = product.layout;
  const int tokens = product.tokens, depth = product.inputs.depth;
  const PanelLayout::Starts whole = layout.starts(kChunkDepth),
                            tail = layout.starts(depth % kChunkDepth);

  const size_t panel_bytes = layout.bytes(depth);
  const int tiles = ceil_div(tokens, MostTokens);

  alignas(kCacheLine) Lanes totals[kPanels * (kWidens ? kBatchTokens : kFewTokens)];
  UnitFactors<Code> factors[kPanels];
  typename Code::Wide wide[2][kChunkGroups];
  Chunk<Code, Group> chunk{.factors = factors,
                           .has_offsets = UnitFactors<Code>::has_offsets(layout),
                           .totals = totals,
                           .pace = ceil_div(whole.back(), kChunkGroups * tiles)};
  const Streams<kPanels> streams{product.run_panels};
  for (int turn = 0; turn < streams.turns(); ++turn) {
    chunk.panels = streams.count(turn);
    const std::byte* at[kPanels];
    for (int p = 0; p < kPanels; ++p)
      at[p] = product.runs[p % 2] + streams.panel(turn, p) * panel_bytes;
    std::memset(totals, 0,
                kPanels * (OnTiles ? round_up(tokens, kTileRows) : tokens) * sizeof(Lanes));
    for (int k = 0; k < depth; k += kChunkDepth) {
      const int chunk_depth = std::min(kChunkDepth, depth - k);
      const PanelLayout::Starts& starts = chunk_depth == kChunkDepth ? whole : tail;
      chunk.group_count = chunk_depth / kGroupDepth;
      for (int p = 0; p < chunk.panels; ++p) {
        factors[p].assign(layout, starts, at[p], chunk_depth);
        const auto* packed = reinterpret_cast<const Packed*>(at[p] + starts[PanelLayout::values]);
        if constexpr (kWidens) {
          for (int i = 0; i < chunk.group_count; ++i)
            wide[p][i].template assign<OnTiles>(packed[i]);
          chunk.groups[p] = wide[p];
        } else {
          chunk.groups[p] = packed;
        }
        chunk.ahead[p] = at[p] + (tiles > 1 || OnTiles ? starts.back()
                                                       : whole[PanelLayout::values] + kFetchAhead);
        at[p] += starts.back();
      }
      for (int term = 0; term < product.inputs.terms; ++term) {
        chunk.inputs = groups_of<Code>(product.inputs, k / kChunkDepth, term, product.first_token);
        if constexpr (OnTiles) {
          const auto offsets = [&](int p) {
            return chunk.has_offsets ? factors[p].offsets : nullptr;
          };
          multiply_on_tiles(TileChunk{{wide[0][0].words[0], wide[1][0].words[0]},
                                      {factors[0].scales, factors[1].scales},
                                      {offsets(0), offsets(1)},
                                      chunk.group_count,
                                      chunk.inputs,
                                      tokens,
                                      totals,
                                      {chunk.ahead[0], chunk.ahead[1]},
                                      whole.back()});
        } else {
          multiply_tiles<Chunk<Code, Group>, MostTokens, kLeastTokens>(tokens, chunk);
        }
      }
    }
    for (int t = 0; t < tokens; ++t) {
      for (int p = 0; p < chunk.panels; ++p) {
        const int panel = p % 2 * product.run_panels + streams.panel(turn, p);
        std::memcpy(product.sums + t * product.sums_stride + panel * kPanelWidth,
                    totals[t * kPanels + p], sizeof(Lanes));
      }
    }
  }
}

HWY_INLINE void with_code(PanelFormat format, const auto& use) {
  using enum PanelFormat;
  if (format == mxfp4) return use(Code<mxfp4>());
  if (format == int4) return use(Code<int4>());
  if (format == int5) return use(Code<int5>());
  if (format == int6) return use(Code<int6>());
  use(Code<int8>());
}

void multiply_integer_panels(const RoundedProduct& product, [[maybe_unused]] bool has_tiles) {
  with_code(product.layout.format, [&]<class Code>(Code) HWY_ATTR {
    if (product.tokens <= kFewTokens) {
      return multiply_runs<Code, typename Code::Packed, kSmallTileTokens>(product);
    }
    if constexpr (HWY_ARCH_X86_64 && Code::kDot == Dot::quads && Code::kUnits == 1) {
      if (has_tiles && product.tokens > kTileRows) {
        return multiply_runs<Code, typename Code::Wide, kTileRows, true>(product);
      }
    }
    multiply_runs<Code, typename Code::Wide, kTileTokens>(product);
  });
}

void round_inputs(const float* inputs, int token, const RoundedInputs& rounded) {
  with_code(rounded.format, [&]<class Code>(Code) HWY_ATTR {
    float remainder[kGroupDepth];
    for (int group = 0; group < rounded.depth / kGroupDepth; ++group) {
      for (int term = 0; term < rounded.terms; ++term) {
        Code::round(
            term == 0 ? inputs + group * kGroupDepth : remainder,
            groups_of<Code>(rounded, group / kChunkGroups, term, token)[group % kChunkGroups],
            term + 1 < rounded.terms ? remainder : nullptr);
      }
    }
  });
}

}  // namespace
}  // namespace treadle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace treadle::cpu {

HWY_EXPORT(round_inputs);
HWY_EXPORT(multiply_integer_panels);

std::span<const RoundedKernel> integer_kernels() {
  constexpr auto kRound = [](const float* inputs, int token, const RoundedInputs& rounded) {
    HWY_DYNAMIC_DISPATCH(round_inputs)(inputs, token, rounded);
  };
  static constexpr RoundedKernel kKernels[] = {
      {kRound,
       [](const RoundedProduct& product) {
         HWY_DYNAMIC_DISPATCH(multiply_integer_panels)(product, true);
       }},
      {kRound, [](const RoundedProduct& product) {
         HWY_DYNAMIC_DISPATCH(multiply_integer_panels)(product, false);
       }}};
  static const bool has_tiles = enable_matrix_tiles();
  return std::span(kKernels).last(has_tiles ? 2 : 1);
}

}  // namespace treadle::cpu
#endif
