#pragma once

// How prefill attention on Hopper gets its work, its queries and its keys: a block's shared memory,
// and the warpgroup that fills it.
//
// A read of global memory would wait for every copy that is under way. So all that a block needs to
// know of its items is put in shared memory first, and no register may spill.

#include "backend/cuda/kernels/attention_item.cuh"
#include "base/integers.h"

namespace treadle::cuda::wide_attention {

/// A block's work in one round.
struct alignas(16) Task {
  AttentionItem item;
  KeyRange range;
  const int* table;
  int kv_head;          ///< Negative after the last.
  int first_dimension;  ///< Of the values.
};

inline constexpr int kMostRounds = 63;
inline constexpr int kMostSharedSinks = 256;

template <int kHeadSize>
struct Block {
  static constexpr int kQueryThreads = 2 * wide_item_queries(kHeadSize, true);
  static constexpr int kThreads = kQueryThreads + 128;
  static constexpr int kCopyRegisters = kHeadSize == 128 ? 40 : 56;
  static constexpr int kQueryRegisters = kHeadSize == 64 ? 152 : kHeadSize == 128 ? 232 : 224;
  /// A wider head's values are shared out among tasks, each of which works out all of the scores.
  static constexpr int kValueWidth = kHeadSize < 128 ? kHeadSize : 128;
  static constexpr int kItemTasks = kHeadSize / kValueWidth;
  static constexpr int kStages = 768 / kHeadSize;
  static constexpr int kStageBytes = kKeyTileBytes<kHeadSize> + kKeyTileBytes<kValueWidth>;
  /// Queries are laid out like keys. They go through the ring to registers, 128 to a stage, unless
  /// they are so wide that they stay in a stage of their own, after the ring.
  static constexpr bool kQueriesStay = kHeadSize > 128;
  static constexpr int kQueryStages = kQueriesStay ? 0 : ceil_div(kQueryThreads / 2, 2 * kKeyTile);
  /// Of a thread's totals, those that there are no registers for.
  static constexpr int kParkedValues = kHeadSize == 128 ? 16 : kHeadSize == 64 ? 8 : 0;

  static constexpr int kParkedOffset =
      kStages * kStageBytes + (kQueriesStay ? 2 * kKeyTileBytes<kHeadSize> : 0);
  static constexpr int kTasksOffset = kParkedOffset + (kParkedValues + 4) * 4 * kQueryThreads;
  static constexpr int kSinksOffset = kTasksOffset + (kMostRounds + 1) * sizeof(Task);
  static constexpr int kBarriersOffset = kSinksOffset + kMostSharedSinks * sizeof(float);
  static constexpr int kSharedBytes = kBarriersOffset + 16 * (kStages + 1);
  static_assert(kSharedBytes <= 227 * 1024);

  template <class T>
  __device__ static T* at(int offset) {
    extern __shared__ __align__(1024) std::byte shared[];
    return reinterpret_cast<T*>(shared + offset);
  }
  __device__ static Task& task(int round) { return at<Task>(kTasksOffset)[round]; }
  __device__ static bool has_task(int round) { return uniform(task(round).kv_head) >= 0; }
};

/// A place in the ring, whose stages hold a tile's keys and then its values.
template <int kHeadSize>
class Stage {
 public:
  __device__ explicit Stage(uint32_t shared, int index = 0, int parity = 0)
      : shared_(shared), index_(index), parity_(parity) {}

  /// The stage of a round's queries, if they stay.
  __device__ Stage queries(int round) const {
    return Stage(shared_, Block<kHeadSize>::kStages, round % 2);
  }

  __device__ uint32_t keys() const { return shared_ + index_ * Block<kHeadSize>::kStageBytes; }
  __device__ uint32_t values() const { return keys() + kKeyTileBytes<kHeadSize>; }
  __device__ uint32_t full() const {
    return shared_ + Block<kHeadSize>::kBarriersOffset + 16 * index_;
  }
  __device__ uint32_t empty() const { return full() + 8; }
  __device__ void wait_until_full() const { barrier_wait(full(), parity_); }
  __device__ void wait_until_empty() const { barrier_wait(empty(), parity_ ^ 1); }

  __device__ void advance() {
    if (++index_ < Block<kHeadSize>::kStages) return;
    index_ = 0;
    parity_ ^= 1;
  }

 private:
  uint32_t shared_;
  int index_;
  int parity_;
};

/// Called by the whole block. Items come longest first, so the blocks take them in a line that
/// doubles back.
template <class Block>
__device__ inline void share_tasks(const AttentionParams& p) {
  if (const unsigned round = threadIdx.x; round <= kMostRounds) {
    const unsigned task = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    const unsigned index = task / Block::kItemTasks;
    Block::task(round).kv_head = -1;
    if (index < p.wide_items.size() * p.shape.kv_heads) {
      const AttentionItem item = p.wide_items.data()[index / p.shape.kv_heads];
      Block::task(round) = {item, KeyRange(p, item, p.positions[item.first_token]),
                            p.tables.data() + item.table, int(index % p.shape.kv_heads),
                            int(task % Block::kItemTasks * Block::kValueWidth)};
    }
  }
  if (p.sinks != nullptr && threadIdx.x < min(p.shape.kv_heads * p.shape.group, kMostSharedSinks)) {
    Block::template at<float>(Block::kSinksOffset)[threadIdx.x] = p.sinks[threadIdx.x];
  }
}

__device__ inline uint32_t query_offset(unsigned query, int piece, int tile_bytes) {
  return query / kKeyTile % 2 * tile_bytes + piece_offset(query % kKeyTile, piece);
}

/// A warp takes 32 queries: each lane finds one, and they copy them together.
template <int kHeadSize>
__device__ inline void copy_queries(const AttentionParams& p, const Task& task, int first,
                                    uint32_t stage) {
  first += warp_id() % 4 * 32;
  if (first >= Block<kHeadSize>::kQueryThreads / 2) return;
  const unsigned row = QueryPlace(p.shape, task.item, task.kv_head, first + lane_id()).row(p.shape);
  const int piece = threadIdx.x % 8;
#pragma unroll 2
  for (int index = lane_id() / 8; index < 32; index += 4) {
    const Bf16* from =
        p.queries + size_t{__shfl_sync(kAllLanes, row, index)} * kHeadSize + 8 * piece;
    const uint32_t to = stage + query_offset(first + index, piece, kKeyTileBytes<kHeadSize>);
#pragma unroll
    for (int slab = 0; slab < kHeadSize / kSlabColumns; ++slab) {
      copy_async<16>(to + slab * kKeySlabBytes, from + slab * kSlabColumns);
    }
  }
}

template <int kHeadSize>
__device__ inline void copy_items(const AttentionParams& p, Stage<kHeadSize> stage) {
  using Own = Block<kHeadSize>;
  constexpr int kPartBytes = kKeyTileBytes<Own::kValueWidth>;
  // The arrival itself follows the copies' writes, so wgmma finds them without a fence.
  const auto hand_over = [&] {
    barrier_arrive_after_copies(stage.full());
    stage.advance();
  };
  for (int round = 0; Own::has_task(round); ++round) {
    const Task& task = Own::task(round);
    if constexpr (Own::kQueriesStay) {
      const Stage<kHeadSize> own = stage.queries(round);
      own.wait_until_empty();
      copy_queries<kHeadSize>(p, task, 0, own.keys());
      barrier_arrive_after_copies(own.full());
    }
#pragma unroll 1
    for (int i = 0; i < Own::kQueryStages; ++i, hand_over()) {
      stage.wait_until_empty();
      copy_queries<kHeadSize>(p, task, i * 2 * kKeyTile, stage.keys());
    }
    auto loader = task.range.loader<Own::kValueWidth, 4>(p.cache, task.table, task.kv_head);
    for (int tile = uniform(task.range.first_tile), end = uniform(task.range.end_tile); tile < end;
         ++tile, hand_over()) {
      stage.wait_until_empty();
      if constexpr (Own::kItemTasks == 1) {
        loader.start_both(stage.keys(), tile);
      } else {
#pragma unroll 1
        for (int part = 0; part <= Own::kItemTasks; ++part) {
          const bool values = part == Own::kItemTasks;
          loader.start(stage.keys() + part * kPartBytes, tile, values,
                       values ? task.first_dimension : part * Own::kValueWidth);
        }
      }
      if (!p.cache.fp8) continue;
      commit_copies();
      wait_for_copies<0>();
#pragma unroll 1
      for (int part = 0; part <= Own::kItemTasks; ++part) {
        loader.finish(p.cache, stage.keys() + part * kPartBytes);
      }
      fence_async_proxy();
    }
  }
  // The others always look one stage ahead.
  stage.wait_until_empty();
  hand_over();
  commit_copies();
  wait_for_copies<0>();
}

}  // namespace treadle::cuda::wide_attention
