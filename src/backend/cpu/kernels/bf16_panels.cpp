// BF16 panels against BF16 inputs, with the x86 instructions for that. Highway has no AMX.

#include <algorithm>
#include <vector>

#include "backend/cpu/kernels/rounded_panels.h"
#include "backend/cpu/kernels/tiles.h"
#include "base/machine.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace treadle::cpu {
namespace {

#ifdef __x86_64__

constexpr int kGroupBytes = value_bytes(PanelFormat::bf16, kGroupDepth);  // Of a panel: one tile.

/// The inputs are [groups, rows] lines.
std::byte* line_of(const RoundedInputs& rounded, ptrdiff_t group, int token) {
  return rounded.data + (group * rounded.bf16_rows() + token) * kLineBytes;
}

[[gnu::target("avx512f,avx512bw,avx512bf16")]] void round_to_bf16(const float* inputs, int token,
                                                                  const RoundedInputs& rounded) {
  for (int group = 0; group < rounded.depth / kGroupDepth; ++group, inputs += kGroupDepth) {
    *reinterpret_cast<__m512bh*>(line_of(rounded, group, token)) =
        _mm512_cvtne2ps_pbh(_mm512_loadu_ps(inputs + 16), _mm512_loadu_ps(inputs));
  }
}

/// One pass of some tokens down a few panels. While those panels' passes go on, they fetch the
/// weights that follow at an even pace.
template <int Panels>
struct Pass {
  const std::byte* panels[Panels];
  float* sums[Panels];
  ptrdiff_t sums_stride;
  int groups;
  const std::byte* inputs;
  ptrdiff_t input_stride;  ///< From group to group.
  int tokens;
  bool whole_tiles;  ///< Each row of a tile is one of its tokens.
  ptrdiff_t ahead;   ///< From `panels` to what this pass fetches.
  int pace;          ///< Bytes of each panel to fetch for a group.

  [[gnu::always_inline]] void fetch(ptrdiff_t group) const {
    for (int at = 0; at < pace; at += kLineBytes) {
#pragma GCC unroll 4
      for (const std::byte* panel : panels)
        __builtin_prefetch(panel + ahead + group * pace + at, 0, 2);
    }
  }
};

template <int Panels>
void for_each_pass(const RoundedProduct& product, int most_tokens,
                   void (*multiply)(const Pass<Panels>&)) {
  const int groups = product.inputs.depth / kGroupDepth;
  const int passes = ceil_div(product.tokens, most_tokens);
  const ptrdiff_t panel_bytes = ptrdiff_t{groups} * kGroupBytes;
  const ptrdiff_t run_floats = product.run_panels * kPanelWidth;
  const Streams<Panels> streams{product.run_panels};
  Pass<Panels> pass{
      .sums_stride = product.sums_stride,
      .groups = groups,
      .input_stride = product.inputs.bf16_rows() * kLineBytes,
      .pace = product.cached ? 0 : round_up(ceil_div(kGroupBytes, passes), kLineBytes)};
  for (int turn = 0; turn < streams.turns(); ++turn) {
    for (int index = 0, first = 0; index < passes; ++index, first += most_tokens) {
      for (int p = 0; p < Panels; ++p) {
        const int panel = streams.panel(turn, p);
        pass.panels[p] = product.runs[p % 2] + panel * panel_bytes;
        pass.sums[p] =
            product.sums + first * pass.sums_stride + p % 2 * run_floats + panel * kPanelWidth;
      }
      pass.inputs = line_of(product.inputs, 0, product.first_token + first);
      pass.tokens = std::min(most_tokens, product.tokens - first);
      pass.whole_tiles = product.tokens < kTileRows || pass.tokens % kTileRows == 0;
      pass.ahead = passes == 1 ? kGroupBytes : panel_bytes + index * panel_bytes / passes;
      multiply(pass);
    }
  }
}

template <int Tokens, int Panels>
[[gnu::target("avx512f,avx512bw,avx512bf16")]] void pass_with_dots(const Pass<Panels>& pass) {
  if constexpr (Tokens > 1) {
    if (pass.tokens <= Tokens / 2) return pass_with_dots<Tokens / 2>(pass);
  }
  __m512 sums[Tokens][Panels] = {};
  for (ptrdiff_t group = 0; group < pass.groups; ++group) {
    pass.fetch(group);
    const auto* const inputs =
        reinterpret_cast<const int32_t*>(pass.inputs + group * pass.input_stride);
    for (ptrdiff_t line = 0; line < kTileRows; ++line) {
#pragma GCC unroll 16
      for (int i = 0; i < Tokens * Panels; ++i) {
        const int t = i / Panels, p = i % Panels;
        const auto* const weights = reinterpret_cast<const __m512bh*>(pass.panels[p]);
        const auto pair =
            reinterpret_cast<__m512bh>(_mm512_set1_epi32(inputs[t * kTileRows + line]));
        sums[t][p] = _mm512_dpbf16_ps(sums[t][p], weights[group * kTileRows + line], pair);
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < Tokens * Panels; ++i) {
    const int t = i / Panels, p = i % Panels;
    if (t < pass.tokens) _mm512_storeu_ps(pass.sums[p] + t * pass.sums_stride, sums[t][p]);
  }
}

void multiply_with_dots(const RoundedProduct& product) {
  if (product.tokens <= 4 && product.run_panels > 1)
    return for_each_pass(product, 4, pass_with_dots<4, kStreams>);
  for_each_pass(product, 8, pass_with_dots<8, 2>);
}

/// Tiles 0 to 3 are sums, 4 and 5 inputs, and 6 and 7 weights. Four panels meet one tile of inputs,
/// or two meet two.
template <int Panels>
[[gnu::target("amx-tile,amx-bf16,avx512f")]] void pass_with_tiles(const Pass<Panels>& pass) {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (ptrdiff_t group = 0; group < pass.groups; ++group) {
    pass.fetch(group);
    const std::byte* const inputs = pass.inputs + group * pass.input_stride;
    _tile_loadd(4, inputs, kLineBytes);
    _tile_loadd(6, pass.panels[0] + group * kGroupBytes, kLineBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, pass.panels[1] + group * kGroupBytes, kLineBytes);
    _tile_dpbf16ps(1, 4, 7);
    if constexpr (Panels == 4) {
      _tile_loadd(6, pass.panels[2] + group * kGroupBytes, kLineBytes);
      _tile_dpbf16ps(2, 4, 6);
      _tile_loadd(7, pass.panels[3] + group * kGroupBytes, kLineBytes);
      _tile_dpbf16ps(3, 4, 7);
    } else if (pass.tokens > kTileRows) {
      _tile_loadd(5, inputs + kTileRows * kLineBytes, kLineBytes);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
  }

  // A last tile that has rows past the tokens goes by way of a copy.
  alignas(kLineBytes) float spare[2 * kTileRows][Panels][kPanelWidth];
  const ptrdiff_t stride = pass.whole_tiles ? pass.sums_stride : Panels * kPanelWidth;
  const auto place = [&](int tile) {
    return (pass.whole_tiles ? pass.sums[tile % Panels] : spare[0][tile % Panels]) +
           tile / Panels * kTileRows * stride;
  };
  _tile_stored(0, place(0), stride * sizeof(float));
  _tile_stored(1, place(1), stride * sizeof(float));
  if (Panels == 4 || pass.tokens > kTileRows) {
    _tile_stored(2, place(2), stride * sizeof(float));
    _tile_stored(3, place(3), stride * sizeof(float));
  }
  tile_fence(spare);
  for (int t = 0; !pass.whole_tiles && t < pass.tokens; ++t) {
    for (int p = 0; p < Panels; ++p) {
      _mm512_storeu_ps(pass.sums[p] + t * pass.sums_stride, _mm512_load_ps(spare[t][p]));
    }
  }
}

void multiply_with_tiles(const RoundedProduct& product) {
  TileShapes shapes;
  for (int tile = 0; tile < 8; ++tile) {
    shapes.row_bytes[tile] = kLineBytes;
    shapes.rows[tile] = tile < 6 ? std::min(kTileRows, product.tokens) : kTileRows;
  }
  shapes.apply();
  if (product.tokens <= kTileRows && product.run_panels > 1) {
    for_each_pass(product, kTileRows, pass_with_tiles<4>);
  } else {
    for_each_pass(product, 2 * kTileRows, pass_with_tiles<2>);
  }
}

#endif

}  // namespace

std::span<const RoundedKernel> bf16_kernels() {
  static const std::vector<RoundedKernel> kernels = [] {
    std::vector<RoundedKernel> usable;
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx512bf16")) return usable;
    if (enable_matrix_tiles()) usable.push_back({round_to_bf16, multiply_with_tiles});
    usable.push_back({round_to_bf16, multiply_with_dots});
#endif
    return usable;
  }();
  return kernels;
}

}  // namespace treadle::cpu
