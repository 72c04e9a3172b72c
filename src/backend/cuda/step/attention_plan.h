#pragma once

#include <span>
#include <vector>

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/step/step_block.h"

namespace treadle::cuda {

/// A row as attention sees it. Only the device may know exactly where it starts.
struct QueryRun {
  int first_token = 0;
  int count = 0;
  int least_start = 0;
  int most_start = 0;
  int table = 0;
};

/// Divides one step's attention into blocks' worth of work. A run of keys too long for one block to
/// finish with the others is split: one item takes its first partitions, and one each of the rest.
class AttentionPlanner {
 public:
  /// In a StepBlock, the planner's arrays follow one another in this order.
  static constexpr int kArrays = 4;
  /// The most that a plan's unfinished results take. Splitting stops short of it.
  static constexpr int64_t kPartialBytes = 128 << 20;

  AttentionPlanner(const AttentionShape& shape, const DeviceTraits& device)
      : shape_(shape), device_(device) {}

  /// Puts `tables` and the work lists in the block, from array `first_array` on.
  AttentionGrid plan(std::span<const QueryRun> runs, const std::vector<int>& tables,
                     StepBlock& block, int first_array);

  /// Points the parameters at those arrays, in the device's copy of the block.
  static void bind(AttentionParams& params, const std::byte* block, int first_array);

  /// Of the last plan.
  int64_t partial_bytes() const { return partials_ * bytes_per_partial(); }
  /// The most that the work lists take for a step of this many tokens.
  int64_t most_list_bytes(int tokens) const;

 private:
  int64_t bytes_per_partial() const;
  void add_items(const QueryRun& run, int item_queries, std::vector<AttentionItem>& items) const;
  void split(std::vector<AttentionItem>& items, int resident_blocks, int least_tiles);
  int partition_after(int tile) const { return partition_end(tile, shape_.head_size); }
  /// Of a split item: after whole partitions, and at least one.
  int first_part_end(const AttentionItem& item, int limit) const;
  int count_parts(const AttentionItem& item, int limit) const;

  AttentionShape shape_;
  DeviceTraits device_;
  std::vector<AttentionItem> narrow_;
  std::vector<AttentionItem> wide_;
  std::vector<MergeItem> merges_;
  int64_t partials_ = 0;
};

}  // namespace treadle::cuda
