// Integer panels on AMX tiles, which Highway does not have.

#include "backend/cpu/kernels/integer_tiles.h"

#ifdef __x86_64__
#include <immintrin.h>

namespace treadle::cpu {
namespace {

constexpr int kQuads = kGroupDepth / 4;

/// Tiles are not renamed, so groups take turns with two each of sums, inputs and weights.
constexpr TileShapes kShapes{
    .row_bytes = {kLineBytes, kLineBytes, kGroupDepth, kGroupDepth, kLineBytes, kLineBytes},
    .rows = {kTileRows, kTileRows, kTileRows, kTileRows, kQuads, kQuads}};

/// A pass takes a tile of tokens through one panel. A group's sums are exact, and leave their tile
/// to be scaled. So that neither waits, the tiles work one pass ahead of the vectors.
class Passes {
 public:
  explicit Passes(const TileChunk& chunk) : chunk_(chunk) {}

  [[gnu::target("amx-tile,amx-int8,avx512f")]] void run() {
    const int passes = 2 * ceil_div(chunk_.tokens, kTileRows), groups = chunk_.groups;
    const int pace = ceil_div(2 * chunk_.ahead_bytes, passes * groups);
    tile_fence(&chunk_);
    for (int group = 0; group < groups; ++group) {
      multiply(0, group);
      if (group > 0) store(group - 1);
    }
    store(groups - 1);

    for (int pass = 0; pass < passes; ++pass) {
      const int panel = pass % 2, first = pass / 2 * kTileRows, tokens = chunk_.tokens - first;
      const bool more = pass + 1 < passes;
      const TileChunk::Inputs* const inputs = inputs_of(pass);
      Lanes* const stored = chunk_.totals + 2 * first + panel;
      const std::byte* ahead = chunk_.ahead[panel] + pass / 2 * groups * pace;
      __m512 totals[kTileRows];
#pragma GCC unroll 16
      for (int t = 0; t < kTileRows; ++t) totals[t] = _mm512_load_ps(stored[2 * t]);
      for (int group = 0; group < groups; ++group, ahead += pace) {
        for (int at = 0; at < pace; at += kLineBytes) __builtin_prefetch(ahead + at);
        if (more) multiply(pass + 1, group);
        const __m512 scales = _mm512_load_ps(chunk_.scales[panel][group]);
#pragma GCC unroll 16
        for (int t = 0; t < kTileRows; ++t) {
          if (t % 4 == 0 && t >= tokens) break;
          const __m512 sum = _mm512_cvtepi32_ps(_mm512_load_si512(sums_[group][t]));
          const __m512 scale = _mm512_set1_ps(inputs[t * kChunkGroups + group].scale);
          totals[t] = _mm512_fmadd_ps(_mm512_mul_ps(sum, scale), scales, totals[t]);
        }
        if (more && group > 0) store(group - 1);
      }
      if (more) store(groups - 1);
      for (int group = 0; chunk_.offsets[panel] != nullptr && group < groups; ++group) {
        const __m512 offsets = _mm512_load_ps(chunk_.offsets[panel][group]);
#pragma GCC unroll 16
        for (int t = 0; t < kTileRows; ++t) {
          if (t % 4 == 0 && t >= tokens) break;
          const __m512 sum = _mm512_set1_ps(inputs[t * kChunkGroups + group].sums[0]);
          totals[t] = _mm512_fnmadd_ps(sum, offsets, totals[t]);
        }
      }
#pragma GCC unroll 16
      for (int t = 0; t < kTileRows; ++t) _mm512_store_ps(stored[2 * t], totals[t]);
    }
  }

 private:
  const TileChunk::Inputs* inputs_of(int pass) const {
    return chunk_.inputs + pass / 2 * kTileRows * kChunkGroups;
  }

  [[gnu::target("amx-tile,amx-int8"), gnu::always_inline]] void multiply(int pass,
                                                                         int group) const {
    constexpr int kStride = kChunkGroups * sizeof(TileChunk::Inputs);
    const int32_t* const inputs = inputs_of(pass)[group].words;
    const int32_t* const weights = chunk_.weights[pass % 2] + group * kQuads * kPanelWidth;
    if (group % 2 == 0) {
      _tile_zero(0);
      _tile_loadd(2, inputs, kStride);
      _tile_loadd(4, weights, kLineBytes);
      _tile_dpbssd(0, 2, 4);
    } else {
      _tile_zero(1);
      _tile_loadd(3, inputs, kStride);
      _tile_loadd(5, weights, kLineBytes);
      _tile_dpbssd(1, 3, 5);
    }
  }

  [[gnu::target("amx-tile"), gnu::always_inline]] void store(int group) {
    tile_fence(sums_);
    if (group % 2 == 0) {
      _tile_stored(0, sums_[group], kLineBytes);
    } else {
      _tile_stored(1, sums_[group], kLineBytes);
    }
    tile_fence(sums_);
  }

  TileChunk chunk_;
  alignas(kLineBytes) int32_t sums_[kChunkGroups][kTileRows][kPanelWidth];
};

}  // namespace

void multiply_on_tiles(const TileChunk& chunk) {
  kShapes.apply();
  Passes(chunk).run();
}

}  // namespace treadle::cpu
#endif
