#include "backend/mlx/memory_plan.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "base/integers.h"
#include "exec/layout.h"

namespace treadle::mlx {
namespace {

constexpr int kPageSize = 16;
/// A strip has an eighth to spare, and is rounded up to so many pages.
constexpr int kGrowth = 256 / kPageSize;

}  // namespace

/// Always more than `positions`: MLX would answer a write of a whole array with a view of what was
/// written, whose layout is not the strip's.
int strip_size(int positions) {
  return round_up((positions + positions / 8) / kPageSize + 1, kGrowth);
}

int64_t strip_budget(const Layout& layout) {
  return int64_t{layout.page_count} * 9 / 8 + int64_t{layout.max_sequences} * kGrowth;
}

Layout plan_cache(const ModelSpec& spec, ExecutorOptions options, int64_t free_bytes) {
  const Layout unbounded =
      plan_layout(spec, options, {kPageSize, std::numeric_limits<int64_t>::max()});
  if (options.kv_cache_bytes != 0) return unbounded;

  const int64_t share = free_bytes / 3 * 2;  // The rest is for activations, and for the machine.
  const int64_t each = kGrowth * unbounded.page_bytes;
  if (options.fit_sequences && each > 0) {
    options.max_sequences = std::clamp<int64_t>(share / 4 / each, 1, options.max_sequences);
  }
  const int64_t rounding = options.max_sequences * each;
  if (rounding >= share) {
    fail(
        "on MLX, {} sequences need {:.2f} GB beside the KV cache, but only {:.2f} GB is free for "
        "both",
        options.max_sequences, rounding / 1e9, share / 1e9);
  }
  // Eight parts for the cache, and nine for its copies.
  return plan_layout(spec, options, {kPageSize, (share - rounding) / 17 * 8});
}

}  // namespace treadle::mlx
