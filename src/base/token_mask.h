#pragma once

#include <cstdint>
#include <span>

#include "treadle/types.h"

namespace treadle {

/// Limits what one request may generate, as a grammar does. Calls come from one thread at a time.
class TokenMask {
 public:
  virtual ~TokenMask() = default;

  /// Fills in 1 + `drafts.size()` masks of equal length: for the token after `output`, and for the
  /// one after each draft. Token t is bit t % 32 of word t / 32, and the words start as zero. The
  /// masks after a draft that is not allowed do not matter.
  ///
  /// `output` is all that has been generated, so each call's begins with the last's. An exception
  /// fails the request; InvalidArgument means that its constraint exceeds a limit.
  virtual void allow(std::span<const TokenId> output, std::span<const TokenId> drafts,
                     std::span<uint32_t> masks) = 0;
};

}  // namespace treadle
