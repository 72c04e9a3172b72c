#pragma once

#include <cstdint>

namespace treadle {

struct SchedulerStats {
  int running = 0;
  int waiting = 0;
  int used_pages = 0;  ///< Held by running sequences. Cached pages that none holds do not count.

  // Totals since the start.
  int64_t steps = 0;
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;  ///< Of the prompt tokens.
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;
  int64_t drafts = 0;  ///< Rows that had drafted tokens.
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;
};

}  // namespace treadle
