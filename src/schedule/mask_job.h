#pragma once

#include <span>

#include "schedule/sequence.h"

namespace treadle {

/// Fills in one row's masks. The jobs of a step may run side by side, on any threads.
struct MaskJob {
  void run() const noexcept;
  /// An alternative to `run` that takes no time. The row's output is discarded and its sequence is
  /// preempted, so it samples the same token under its real mask in a later step.
  void defer() const noexcept;

  Sequence* sequence = nullptr;
  std::span<const TokenId> drafts;
  std::span<uint32_t> masks;
};

}  // namespace treadle
