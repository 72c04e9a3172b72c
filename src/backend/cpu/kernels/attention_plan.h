#pragma once

#include <algorithm>
#include <vector>

#include "backend/cpu/kernels/rounded_panels.h"

namespace treadle::cpu {

struct Attention;
struct KvRow;

inline constexpr int kPartitionKeys = 128;
inline constexpr int kGroupQueries = kBatchTokens;

/// At most kGroupQueries queries that share keys. Of a row and a KV head, query i belongs to token
/// i / ratio and to head i % ratio of those that read that KV head.
struct QueryGroup {
  const KvRow* row = nullptr;
  int kv_head = 0;
  int first = 0;
  int count = 0;
  int first_key = 0;  ///< Between them they see the keys at [first_key, end_key).
  int end_key = 0;

  int partitions() const { return (end_key - 1) / kPartitionKeys + 1 - first_key / kPartitionKeys; }
  /// The first key that it sees in one of its partitions, or after the last, `end_key`.
  int start_of(int partition) const {
    return std::clamp((first_key / kPartitionKeys + partition) * kPartitionKeys, first_key,
                      end_key);
  }
};

/// The attention of `count` queries to some keys, in `floats(count, head_size)` floats.
struct Partials {
  float* sums;    ///< [count, head_size]: of the values, weighted by 2^(score - peak).
  float* peaks;   ///< Of the scores, which are logarithms to base 2.
  float* totals;  ///< Of the weights.

  Partials(float* memory, int count, int head_size)
      : sums(memory), peaks(sums + count * head_size), totals(peaks + round_up(count, 16)) {}

  static constexpr size_t floats(int count, int head_size) {
    return count * head_size + 2 * round_up(count, 16);
  }
};

/// All the groups' partitions in a row, cut into tasks.
struct AttentionPlan {
  /// If tasks share a group, each stores its partitions' partials, and the last to end merges them.
  struct Job {
    QueryGroup group;
    int sharers_left = 0;
    size_t first_partial = 0;  ///< Among the shared floats.
  };

  struct Cut {
    int job = 0;
    int partition = 0;

    auto operator<=>(const Cut&) const = default;
  };

  std::vector<Job> jobs;
  std::vector<Cut> cuts;  ///< A task goes from one to the next.
  size_t shared_floats = 0;

  /// The tasks cost the same, as nearly as partitions and memory allow.
  void assign(const Attention& attention, int threads);
};

}  // namespace treadle::cpu
