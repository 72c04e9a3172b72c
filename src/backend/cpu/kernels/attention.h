#pragma once

#include <cstddef>
#include <span>

#include "backend/cpu/kernels/attention_plan.h"
#include "backend/cpu/kernels/kv_store.h"
#include "backend/cpu/kernels/scratch.h"
#include "base/thread_pool.h"

namespace treadle::cpu {

/// Causal grouped-query attention for the rows of a step.
struct Attention {
  std::span<const KvRow> rows;
  const float* queries = nullptr;  ///< [tokens, query_stride], which begins [heads, head_size].
  size_t query_stride = 0;
  float* output = nullptr;  ///< [tokens, heads, head_size]

  KvType kv_type = KvType::bf16;
  KvStore earlier;  ///< Has the positions before each row's start.
  KvStore own;      ///< Has the rest.

  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;  ///< A multiple of 32.
  float scale = 0;    ///< Positive.
  int window = 0;
  const float* sinks = nullptr;
  /// If set, it multiplies the keys and values, by queries and weights that it rounds to BF16.
  const RoundedKernel* bf16_kernel = nullptr;

  /// The first that the query at a position sees.
  int first_key(int position) const { return window > 0 ? std::max(0, position + 1 - window) : 0; }
};

/// Memory that `attend` keeps from call to call.
struct AttentionWorkspace {
  AttentionPlan plan;
  Scratch<float> scratch;
  Scratch<float> partials;
};

/// Keys are cut into partitions at fixed positions. Each has a softmax of its own, and they are
/// merged in order, whether one thread takes them all or many share them. So a query's output has
/// the same bits in any chunk or batch, and on any number of threads.
void attend(const Attention& attention, AttentionWorkspace& workspace, ThreadPool& pool);

}  // namespace treadle::cpu
