#pragma once

#include <cstdint>

#include "backend/cpu/kernels/panel.h"
#include "backend/cpu/kernels/tiles.h"

namespace treadle::cpu {

inline constexpr int kChunkGroups = kChunkDepth / kGroupDepth;

/// A float for each output of a panel.
using Lanes = float[kPanelWidth];

/// A token's rounded inputs to one group, whose `Units` parts can each have factors of their own.
template <int Units, int Words>
struct RoundedGroup {
  float scale;
  float sums[Units];  ///< Of the rounded inputs, which offsets multiply.
  int32_t starts[Units];
  int32_t words[Words];
};

/// One chunk of two panels, decoded, and the tokens that it multiplies on AMX tiles. Its groups
/// have one unit each: with two, scaling the sums takes as long as the tiles save.
struct TileChunk {
  using Inputs = RoundedGroup<1, kGroupDepth / 4>;

  std::array<const int32_t*, 2> weights;  ///< [quads, kPanelWidth] words of signed bytes.
  std::array<const Lanes*, 2> scales;     ///< For each group.
  std::array<const Lanes*, 2> offsets;    ///< The same, or null.
  int groups;
  const Inputs* inputs;  ///< [tokens, kChunkGroups]
  int tokens;
  Lanes* totals;    ///< [tokens, 2], to add to. It has rows up to a multiple of kTileRows.
  PanelPair ahead;  ///< To fetch meanwhile.
  int ahead_bytes;
};

/// Does the arithmetic of the vector kernels, in their order.
void multiply_on_tiles(const TileChunk& chunk);

}  // namespace treadle::cpu
