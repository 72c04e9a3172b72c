#pragma once

#include <vector>

#include "backend/cuda/kernels/tokens.h"
#include "backend/cuda/step/attention_plan.h"
#include "backend/cuda/step/kv_cache.h"

namespace treadle::cuda {

/// Everything about a step that its launches depend on. The rest they read on the device, so steps
/// of one shape can share a graph.
struct StepShape {
  struct Group {
    AttentionGrid attention;
    AttentionGrid tail_attention;  ///< If the step gathers, and the tail reads this group.
    int ring_runs = 0;

    auto operator<=>(const Group&) const = default;
  };

  int tokens = 0;        ///< Padded.
  int outputs = 0;       ///< Padded.
  int rows = 0;          ///< An upper bound.
  bool gathers = false;  ///< Some tokens have no output.
  std::vector<Group> groups;
  DeltaGrid delta;

  /// Only the shapes of decoding come again, and only small steps are quicker than their launches.
  bool repeats = false;

  auto operator<=>(const StepShape&) const = default;
};

/// The size of the arrays that hold this many tokens.
int padded_tokens(int tokens);

/// Turns a step into the arrays that the kernels read.
class StepPlanner {
 public:
  /// The arrays of the block: these, then each group's.
  enum Array {
    kRows,
    kTokens,
    kOutputTokens,
    kDeltaRuns,
    kDeltaChunks,
    kFirstChunks,
    kSharedArrays
  };
  enum GroupArray {
    kRowPages,
    kRingRuns,
    kAttentionArrays,
    kTailAttentionArrays = kAttentionArrays + AttentionPlanner::kArrays,
    kGroupArrays = kTailAttentionArrays + AttentionPlanner::kArrays
  };

  static int array(int group, GroupArray which) {
    return kSharedArrays + group * kGroupArrays + which;
  }

  StepPlanner(const Program& program, const KvCache& cache);

  /// The largest block that a step can need.
  int64_t most_bytes(const Layout& layout) const;

  /// The step must have rows.
  const StepShape& plan(const Step& step);
  std::span<const std::byte> block() const { return block_.bytes(); }

  /// Bytes of the cache that the last step has to read, in layers without a window or with one.
  int64_t cache_bytes(bool sliding) const { return cache_bytes_[sliding]; }
  /// Rows of the last step that take the delta rule's recurrence.
  int delta_runs() const { return delta_runs_.size(); }

 private:
  StepShape::Group plan_group(int group, const Step& step);
  DeltaGrid plan_delta_rule(const Step& step);
  int add_page_table(const Row& row);
  int add_ring_table(int group, const Row& row, int least_start);

  std::span<const LayerGroup> groups_;
  bool recurrent_;
  const KvCache& cache_;
  std::vector<AttentionPlanner> attention_;
  StepShape shape_;
  StepBlock block_;
  int64_t cache_bytes_[2] = {};

  // Kept between steps for their capacity.
  std::vector<StepRow> rows_;
  std::vector<int> output_tokens_;
  std::vector<int> tables_;
  std::vector<RowPages> row_pages_;
  std::vector<RingRun> ring_runs_;
  std::vector<QueryRun> query_runs_;
  std::vector<QueryRun> output_runs_;
  std::vector<DeltaRun> delta_runs_;
  std::vector<DeltaChunk> delta_chunks_;
  std::vector<int> first_chunks_;
  int scratch_pages_ = 0;
};

}  // namespace treadle::cuda
