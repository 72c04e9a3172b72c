#pragma once

#include <span>

#include "treadle/types.h"

namespace treadle {

/// Consecutive queries of one sequence.
struct AttentionRow {
  int start = 0;  ///< Position of the first query.
  int count = 0;
  std::span<const PageId> pages;  ///< Covers positions [0, start + count).
};

/// Causal grouped-query attention over a paged cache that already holds the queries' own keys and
/// values. `rows` and their page tables are in host memory. Every other array is contiguous, in the
/// device's memory, and aligned to 16 bytes unless it is `sinks`.
struct PagedAttention {
  const Bf16* queries = nullptr;  ///< [tokens, heads, head_size]: every row's, end to end.
  const Bf16* keys = nullptr;     ///< [page_count, page_size, kv_heads, head_size]
  const Bf16* values = nullptr;   ///< As `keys`.
  Bf16* output = nullptr;         ///< As `queries`.
  std::span<const AttentionRow> rows;

  int tokens = 0;  ///< The sum of the rows' counts.
  int heads = 0;   ///< A multiple of `kv_heads`. Head h reads KV head h / (heads / kv_heads).
  int kv_heads = 0;
  int head_size = 0;  ///< 64, 128, 256 or 512.
  int page_count = 0;
  int page_size = 0;  ///< A multiple of 16.

  float scale = 0;  ///< Multiplies query . key. Positive; usually 1 / sqrt(head_size).
  int window = 0;   ///< Position q sees k if q - window < k <= q. 0 is unlimited.
  /// [heads], or null: an unscaled logit that only adds to the softmax denominator.
  const float* sinks = nullptr;
};

/// Throws InvalidArgument, having written nothing, if the arguments disagree. `device` is where the
/// arrays are: `cpu` or `cuda`. On CUDA the work is queued on `stream`, a cudaStream_t, and `rows`
/// may be freed on return. A query's output does not depend on the other queries or on which pages
/// hold its keys. Positions that some query sees must be finite, and the others may hold anything.
void paged_attention(const PagedAttention& attention, Device device, void* stream = nullptr);

}  // namespace treadle
