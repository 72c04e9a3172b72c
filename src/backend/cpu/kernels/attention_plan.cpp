#include "backend/cpu/kernels/attention_plan.h"

#include "backend/cpu/kernels/attention.h"

namespace treadle::cpu {
namespace {

using Job = AttentionPlan::Job;

constexpr size_t kMaxSharedFloats = size_t{8} << 20;
constexpr int kMostTasksPerThread = 4;
// Costs count products of a query and a key.
constexpr int kLoadCost = 8;            // Of a key.
constexpr int64_t kTaskCost = 1 << 15;  // Enough to hide the slow start of a task's reads.

int64_t key_cost(const QueryGroup& group) { return group.count + kLoadCost; }
int64_t cost_of(const QueryGroup& group) {
  return (group.end_key - group.first_key) * key_cost(group);
}

void list_jobs(const Attention& attention, std::vector<Job>& jobs) {
  jobs.clear();
  const int ratio = attention.heads / attention.kv_heads;
  for (const KvRow& row : attention.rows) {
    for (int head = 0; head < attention.kv_heads; ++head) {
      for (int first = 0; first < row.count * ratio; first += kGroupQueries) {
        const int count = std::min(kGroupQueries, row.count * ratio - first);
        jobs.push_back({{&row, head, first, count, attention.first_key(row.start + first / ratio),
                         row.start + (first + count - 1) / ratio + 1}});
      }
    }
  }
}

/// The partition that begins nearest to a key. It is the first or past the last, if `whole`.
int nearest_partition(const QueryGroup& group, int key, bool whole) {
  const int below = whole ? 0 : key / kPartitionKeys - group.first_key / kPartitionKeys;
  const int above = whole ? group.partitions() : below + 1;
  return key - group.start_of(below) < group.start_of(above) - key ? below : above;
}

}  // namespace

void AttentionPlan::assign(const Attention& attention, int threads) {
  list_jobs(attention, jobs);
  int64_t cost = 0;
  for (const Job& job : jobs) cost += cost_of(job.group);
  const int most = threads == 1 ? 1 : kMostTasksPerThread;
  const int64_t tasks = threads * std::clamp<int64_t>(cost / (threads * kTaskCost), 1, most);

  cuts.assign(1, {});
  shared_floats = 0;
  int64_t passed = 0, task = 1;
  for (int index = 0; index < std::ssize(jobs); ++index) {
    Job& job = jobs[index];
    const QueryGroup& group = job.group;
    const size_t floats = group.partitions() * Partials::floats(group.count, attention.head_size);
    // Under a quarter of a task is not worth sharing.
    const bool whole =
        4 * cost_of(group) * tasks < cost || shared_floats + floats > kMaxSharedFloats;
    for (; part_start(cost, tasks, task) < passed + cost_of(group); ++task) {
      const auto keys =
          static_cast<int>((part_start(cost, tasks, task) - passed) / key_cost(group));
      const int partition = nearest_partition(group, group.first_key + keys, whole);
      const Cut cut = partition == group.partitions() ? Cut{index + 1} : Cut{index, partition};
      if (cut == cuts.back()) continue;
      cuts.push_back(cut);
      if (cut.partition > 0) job.sharers_left = std::max(job.sharers_left, 1) + 1;
    }
    passed += cost_of(group);
    job.first_partial = shared_floats;
    if (job.sharers_left > 0) shared_floats += floats;
  }
  if (const Cut end{static_cast<int>(jobs.size())}; cuts.back() != end) cuts.push_back(end);
}

}  // namespace treadle::cpu
