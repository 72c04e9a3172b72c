#pragma once

#include <array>

#include "backend/cpu/kernels/attention.h"

namespace treadle::cpu {

/// A run is this many keys of one head, or their values. They adjoin in the executor's pages.
inline constexpr int kRunKeys = 16;
inline constexpr int kPartitionRuns = kPartitionKeys / kRunKeys;

/// A group's queries, ready for any of its partitions.
struct Queries {
  const Attention* attention;
  const QueryGroup* group;
  std::array<const float*, kGroupQueries> inputs;
  std::array<int, kGroupQueries> positions;
  RoundedInputs rounded;  ///< If there is a BF16 kernel.
};

/// Runs that a thread will soon read.
struct RunsAhead {
  size_t count = 0;
  std::array<const std::byte*, kPartitionRuns> keys, values;
};

struct Partition {
  int index = 0;  ///< Among its group's.
  bool fetched = false;
  RunsAhead ahead;  ///< To fetch meanwhile.
};

/// Where the parts of `attend_partition`'s scratch begin, in floats. The scores come first.
struct PartitionScratch {
  int head_size = 0;

  int rounded() const { return kGroupQueries * kPartitionKeys; }         ///< The weights, in BF16.
  int widened() const { return 2 * rounded(); }                          ///< FP8 keys and values.
  int panels() const { return widened() + kPartitionKeys * head_size; }  ///< A pair.
  int floats() const { return panels() + kPanelWidth * std::max(head_size, kPartitionKeys); }
};

/// Writes the queries' attention to the keys that each sees in one partition.
void attend_partition(const Queries& queries, const Partition& partition, float* scratch,
                      Partials partials);

/// Merges each of `count` partials into the one at the same place in `merged`.
void merge_partials(Partials partials, int count, int head_size, Partials merged);

}  // namespace treadle::cpu
