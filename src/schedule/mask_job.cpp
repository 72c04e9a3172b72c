#include "schedule/mask_job.h"

#include <algorithm>

namespace treadle {

void MaskJob::run() const noexcept {
  // What a finished sequence draws is dropped, but a failure would keep its pages from the cache.
  std::ranges::fill(masks, sequence->finished ? ~0U : 0U);
  if (sequence->finished) return;
  try {
    const std::span<const TokenId> tokens = sequence->tokens;
    if (!sequence->mask) {
      sequence->mask = sequence->request->make_mask(tokens.first(sequence->prompt_length));
    }
    sequence->mask->allow(tokens.subspan(sequence->prompt_length), drafts, masks);
  } catch (const std::exception& error) {
    std::ranges::fill(masks, 0U);
    sequence->mask_failure = get_failure(error);
  }
}

void MaskJob::defer() const noexcept {
  std::ranges::fill(masks, ~0U);
  sequence->mask_deferred = true;
}

}  // namespace treadle
