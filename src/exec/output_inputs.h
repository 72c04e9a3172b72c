#pragma once

#include <cstdint>

#include "treadle/types.h"

namespace treadle {

/// Where a slot's sequence stands.
struct Cursor {
  int32_t position;  ///< Of the next token to run.
  TokenId token;     ///< The last one emitted.
};

/// The forward pass's arrays that a back end's output stage works on, in that back end's memory.
/// Their addresses never change.
struct OutputInputs {
  float* logits;      ///< [outputs, logits_stride], rows in order. The stage only reads them.
  int logits_stride;  ///< A multiple of 16. Columns past the vocabulary hold anything.
  /// Per slot. The forward pass sets `position` to start + count for every row; for rows that
  /// sample, the stage takes back the rejected drafts and sets `token`.
  Cursor* cursors;
};

}  // namespace treadle
