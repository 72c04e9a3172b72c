#pragma once

#include "backend/cpu/kernels/panel.h"
#include "backend/cpu/kernels/tiles.h"

namespace treadle::cpu {

/// The most tokens in one product.
inline constexpr int kBatchTokens = 96;

/// Tokens' inputs, rounded to numbers that multiply several times as fast as float32.
///
/// Integer panels take each group as integers of at least 8 bits and a scale, so a group's sum is
/// exact. BF16 panels take BF16, on a processor with instructions for that.
struct RoundedInputs {
  PanelFormat format{};  ///< Of the panels.
  int tokens = 0;
  int depth = 0;
  int terms = 1;  ///< An input is the sum of these. Each rounds what those before it left over.
  std::byte* data = nullptr;  ///< Begins a cache line. Its form is private to the kernels.

  static constexpr size_t kMostGroupBytes = 2 * kGroupDepth + 12;
  /// Tiles may read past the last token. An odd number of lines spreads over cache sets.
  int bf16_rows() const { return (tokens + kTileRows - 1) | 1; }
  size_t bytes() const {
    const size_t rows = format == PanelFormat::bf16 ? bf16_rows() : tokens * terms + kTileRows - 1;
    return kMostGroupBytes * rows * (round_up(depth, kChunkDepth) / kGroupDepth);
  }
};

/// For two runs of adjoining panels, and some of the tokens:
///   sums[t, run, panel, o] = the sum over k of inputs[first_token + t, k] * runs[run][panel][k, o]
struct RoundedProduct {
  PanelLayout layout;
  PanelPair runs{};
  int run_panels = 0;
  RoundedInputs inputs;
  int first_token = 0;
  int tokens = 0;
  float* sums = nullptr;
  int sums_stride = 0;  ///< From token to token.
  bool cached = false;  ///< The panels need no fetching.
};

struct RoundedKernel {
  void (*round)(const float* inputs, int token, const RoundedInputs& rounded);
  void (*multiply)(const RoundedProduct& product);
};

/// Those that this processor can run, the fastest first: with AMX tiles for many tokens, and on
/// vectors alone. They give the same bits. A NaN or an infinity spreads to its group's scale.
std::span<const RoundedKernel> integer_kernels();

/// Those that this processor can run, the fastest first: on AMX tiles, and on AVX-512's dot
/// products.
std::span<const RoundedKernel> bf16_kernels();

}  // namespace treadle::cpu
