#pragma once

// Paged, grouped-query attention. A query is one token's one head; those that share a KV head are
// numbered token by token, and go through the tensor cores together.
//
// Prefill and decode give the same bits because they do the same arithmetic. Keys are taken in
// tiles, and tiles in partitions, both fixed by absolute position. Each partition has a softmax of
// its own, and partitions are folded together from left to right, whether by the block that
// computed them or afterwards.

#include "backend/cuda/kernels/arrays.h"
#include "backend/cuda/runtime/device.h"
#include "backend/cuda/runtime/queue.h"

namespace treadle::cuda {

inline constexpr int kKeyTile = 64;

/// The tile after the partition that holds `tile`. Partitions start short, so that one short
/// sequence spreads over the card, and grow, so that a long one has few to fold.
__host__ __device__ constexpr int partition_end(int tile, int head_size) {
  const int tiles = tile < 32 ? 2 : tile < 128 ? 4 : tile < 512 ? 8 : 16;
  return (tile | ((head_size > 128 ? tiles / 2 : tiles) - 1)) + 1;
}

/// A short window is one partition.
__host__ __device__ constexpr bool is_partitioned(int window) {
  return window == 0 || window > 4 * kKeyTile;
}

/// What one block does for each KV head: some queries of one row, over whole partitions.
struct alignas(16) AttentionItem {
  int first_token = 0;  ///< Of the row, in the step.
  int first_query = 0;
  int queries = 0;
  int table = 0;  ///< Index in `tables` of the row's page 0, though it may hold only later pages.
  int first_tile = 0;
  int end_tile = 0;
  int partial = -1;  ///< Where the first query's unfinished result goes, or -1 to finish it.
};

inline constexpr int kMergeQueries = 4;

/// Folds and finishes up to kMergeQueries queries.
struct alignas(16) MergeItem {
  int first_token = 0;
  int first_query = 0;
  int queries = 0;
  int partial = 0;  ///< Of the first query's first part.
  int parts = 0;
  int part_stride = 0;
};

/// Floats in an unfinished result: the weighted values, the reference score and the sum of weights.
__host__ __device__ constexpr int partial_floats(int head_size) { return head_size + 4; }

struct AttentionShape {
  int kv_heads = 0;
  int group = 0;      ///< Query heads for each KV head.
  int head_size = 0;  ///< 64, 128, 256 or 512.
  int window = 0;

  bool operator==(const AttentionShape&) const = default;
};

struct AttentionParams {
  AttentionShape shape;
  float scale = 0;
  const float* sinks = nullptr;
  /// If set, outputs are multiplied by the sigmoids of these: [tokens, gate_stride].
  const float* gates = nullptr;
  int gate_stride = 0;
  const Bf16* queries = nullptr;   ///< [tokens, heads, head size]
  const int* positions = nullptr;  ///< [tokens]
  KvView cache;
  Panel output;
  float* partials = nullptr;  ///< [partial, KV head, partial_floats]

  StepArray<int> tables;
  StepArray<AttentionItem> narrow_items;
  StepArray<AttentionItem> wide_items;
  StepArray<MergeItem> merge_items;

  /// Keys before a row's start were written by earlier steps, and can be fetched at once. A tile is
  /// then one head's part of a page, and contiguous.
  bool past_is_ready = false;
};

/// Upper bounds on the numbers of items.
struct AttentionGrid {
  int narrow = 0;
  int wide = 0;
  int merge = 0;

  auto operator<=>(const AttentionGrid&) const = default;
};

inline constexpr int kNarrowItemQueries = 16;

__host__ __device__ constexpr int wide_item_queries(int head_size, bool hopper) {
  if (hopper && head_size <= 256) return head_size == 64 ? 192 : 128;
  return head_size == 512 ? 32 : 64;
}

void run_attention(Queue& queue, const AttentionGrid& grid, const AttentionParams& params);

}  // namespace treadle::cuda
