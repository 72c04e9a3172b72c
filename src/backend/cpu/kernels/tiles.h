#pragma once

#include <array>
#include <cstdint>

namespace treadle::cpu {

/// The most rows of an AMX tile. A row has at most a line.
inline constexpr int kTileRows = 16;

/// The sizes of the eight tiles, as the processor reads them.
struct alignas(64) TileShapes {
  std::array<uint8_t, 16> header{1};
  std::array<uint16_t, 16> row_bytes{};
  std::array<uint8_t, 16> rows{};

  bool operator==(const TileShapes&) const = default;

  /// Makes them this thread's. That stalls it, so it is done only if they differ, and the
  /// tiles are never released. A switch of threads then has 8 KB more to save.
  void apply() const {
#ifdef __x86_64__
    // GCC's intrinsics say that these take 8 bytes.
    TileShapes current;
    asm volatile("sttilecfg %0" : "=m"(current));
    if (current != *this) asm volatile("ldtilecfg %0" : : "m"(*this));
#endif
  }
};

/// Some compilers' intrinsics do not say that tiles load from memory and store to it.
inline void tile_fence(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

}  // namespace treadle::cpu
