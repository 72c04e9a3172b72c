#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "backend/cpu/kernels/panel_layout.h"

namespace treadle::cpu {

using PanelPair = std::array<const std::byte*, 2>;

/// A core reads memory fastest in this many streams, each fetched this many bytes ahead.
inline constexpr int kStreams = 4;
inline constexpr int kFetchAhead = 512;

/// Takes two runs of adjoining panels in `Count` streams. Stream s is in run s % 2, and gives one
/// panel at each turn.
template <int Count>
struct Streams {
  int run_panels = 0;

  int turns() const { return ceil_div(run_panels, Count / 2); }
  /// The streams that have not ended.
  int count(int turn) const { return 2 * ceil_div(run_panels - turn, turns()); }
  /// In its run. A stream that has ended repeats the first of that run.
  int panel(int turn, int stream) const {
    const int index = stream / 2 * turns() + turn;
    return index < run_panels ? index : turn;
  }
};

/// For each of two panels p:
///   sums[p][t, o] = (or +=) the sum over k < depth of inputs[t][first_input + k] * panels[p][k, o]
struct FloatProduct {
  PanelLayout layout;
  PanelPair panels{};
  int depth = 0;  ///< Even for BF16, and one chunk for FP8.
  std::span<const float* const> inputs;
  int first_input = 0;
  std::array<float*, 2> sums{};
  int sums_stride = 0;
  bool accumulate = false;
  /// The panels of the product that follows, if they should be fetched at an even pace during this
  /// one, so that memory and arithmetic overlap however many tokens there are.
  PanelPair next{};
};

void multiply_panels(const FloatProduct& product);

/// One token against two runs of adjoining panels that have no factors. It does the same
/// arithmetic.
///   sums[run, panel, o] = the sum over k < depth of input[k] * runs[run][panel][k, o]
struct TokenProduct {
  PanelFormat format{};
  PanelPair runs{};
  int run_panels = 0;
  int depth = 0;
  const float* input = nullptr;
  float* sums = nullptr;
};

void multiply_panels(const TokenProduct& product);

/// The name of the SIMD instructions that the kernels use on this machine.
const char* simd_target();

}  // namespace treadle::cpu
