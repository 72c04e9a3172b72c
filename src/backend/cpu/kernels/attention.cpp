#include "backend/cpu/kernels/attention.h"

#include <atomic>
#include <limits>
#include <numbers>
#include <utility>

#include "backend/cpu/kernels/attention_partition.h"
#include "backend/cpu/kernels/vector_ops.h"

namespace treadle::cpu {
namespace {

using Cut = AttentionPlan::Cut;
using Job = AttentionPlan::Job;

/// Goes through a task's runs a whole partition's worth before the arithmetic does, from job to
/// job, so that short contexts stream as long ones do.
class Scout {
 public:
  Scout(const Attention& attention, std::span<const Job> jobs, Cut first, Cut end)
      : store_(attention.earlier),
        runs_adjoin_(store_.position_stride ==
                     attention.head_size * element_bytes(attention.kv_type)),
        jobs_(jobs),
        end_(end) {
    enter(first);
  }

  /// To be called for each of the task's partitions in turn.
  Partition visit(const QueryGroup& group, int index) {
    if (!runs_adjoin_) return {index};
    const int runs =
        ceil_div(group.start_of(index + 1), kRunKeys) - group.start_of(index) / kRunKeys;
    if (std::exchange(started_, true)) return {index, true, take(runs)};
    take(runs);
    return {index, false, take(kPartitionRuns)};
  }

 private:
  void enter(Cut at) {
    const QueryGroup& group = jobs_[at.job].group;
    job_ = at.job;
    position_ = group.start_of(at.partition) / kRunKeys * kRunKeys;
    end_position_ = job_ == end_.job ? group.start_of(end_.partition) : group.end_key;
  }

  RunsAhead take(size_t count) {
    RunsAhead runs;
    for (; runs.count < count && position_ < end_position_; ++runs.count) {
      const QueryGroup& group = jobs_[job_].group;
      const size_t offset = store_.offset(*group.row, position_, group.kv_head);
      runs.keys[runs.count] = store_.keys + offset;
      runs.values[runs.count] = store_.values + offset;
      position_ += kRunKeys;
      if (position_ >= end_position_ && Cut{job_ + 1} < end_) enter({job_ + 1});
    }
    return runs;
  }

  const KvStore& store_;  // A sliding layer's newest keys are elsewhere, and still cached.
  bool runs_adjoin_;
  std::span<const Job> jobs_;
  Cut end_;
  bool started_ = false;
  int job_ = 0, position_ = 0, end_position_ = 0;
};

/// One thread's memory, and what it does with it.
class Worker {
 public:
  static size_t floats(int head_size) {
    return 2 * Partials::floats(kGroupQueries, head_size) + PartitionScratch{head_size}.floats() +
           RoundedInputs{PanelFormat::bf16, kGroupQueries, head_size}.bytes() / sizeof(float);
  }

  Worker(const Attention& attention, float* memory, float* shared)
      : attention_(attention),
        size_(attention.head_size),
        merged_(memory),
        latest_(merged_ + Partials::floats(kGroupQueries, size_)),
        scratch_(latest_ + Partials::floats(kGroupQueries, size_)),
        rounded_(reinterpret_cast<std::byte*>(scratch_ + PartitionScratch{size_}.floats())),
        shared_(shared) {}

  void run(std::span<Job> jobs, Cut first, Cut end) {
    Scout scout(attention_, jobs, first, end);
    for (Cut at = first; at < end; at = {at.job + 1}) {
      Job& job = jobs[at.job];
      run(job, at.partition, at.job == end.job ? end.partition : job.group.partitions(), scout);
    }
  }

 private:
  void run(Job& job, int first, int end, Scout& scout) {
    const QueryGroup& group = job.group;
    const bool whole = end - first == group.partitions();
    const auto partials = [&](int partition) {
      const size_t offset = job.first_partial + partition * Partials::floats(group.count, size_);
      return Partials(whole ? latest_ : shared_ + offset, group.count, size_);
    };
    const Queries queries = prepare(group);
    const Partials merged = attend_to_sinks(group);
    for (int i = first; i < end; ++i) {
      attend_partition(queries, scout.visit(group, i), scratch_, partials(i));
      if (whole) merge_partials(partials(i), group.count, size_, merged);
    }
    if (!whole) {
      if (--std::atomic_ref(job.sharers_left) > 0) return;
      for (int i = 0; i < group.partitions(); ++i) {
        merge_partials(partials(i), group.count, size_, merged);
      }
    }
    for_each_query(group, [&](int query, size_t token, int head) {
      float* const sums = merged.sums + query * size_;
      scale(sums, 1 / merged.totals[query], size_);
      std::copy_n(sums, size_, attention_.output + (token * attention_.heads + head) * size_);
    });
  }

  /// Calls `visit(query, token, head)`, with the token's place in the step.
  void for_each_query(const QueryGroup& group, const auto& visit) const {
    const int ratio = attention_.heads / attention_.kv_heads;
    int token = group.row->first_token + group.first / ratio, head = group.first % ratio;
    for (int query = 0; query < group.count; ++query) {
      visit(query, token, group.kv_head * ratio + head);
      if (++head < ratio) continue;
      head = 0;
      ++token;
    }
  }

  Queries prepare(const QueryGroup& group) const {
    Queries queries;
    queries.attention = &attention_;
    queries.group = &group;
    queries.rounded = {PanelFormat::bf16, group.count, size_, 1, rounded_};
    for_each_query(group, [&](int query, int token, int head) {
      const float* const inputs =
          attention_.queries + token * attention_.query_stride + head * size_;
      queries.inputs[query] = inputs;
      queries.positions[query] = group.row->start + token - group.row->first_token;
      if (attention_.bf16_kernel) attention_.bf16_kernel->round(inputs, query, queries.rounded);
    });
    return queries;
  }

  Partials attend_to_sinks(const QueryGroup& group) const {
    const Partials merged(merged_, group.count, size_);
    std::fill_n(merged.sums, group.count * size_, 0.0f);
    for_each_query(group, [&](int query, int, int head) {
      merged.peaks[query] = attention_.sinks ? attention_.sinks[head] * std::numbers::log2e_v<float>
                                             : -std::numeric_limits<float>::infinity();
      merged.totals[query] = 1;
    });
    return merged;
  }

  const Attention& attention_;
  int size_;
  float *merged_, *latest_, *scratch_;
  std::byte* rounded_;
  float* shared_;
};

}  // namespace

void attend(const Attention& attention, AttentionWorkspace& workspace, ThreadPool& pool) {
  AttentionPlan& plan = workspace.plan;
  plan.assign(attention, pool.size());
  const size_t thread_floats = round_up(Worker::floats(attention.head_size), 1024);  // Whole pages.
  float* const threads = workspace.scratch.reserve(pool.size() * thread_floats);
  float* const shared = workspace.partials.reserve(plan.shared_floats);
  pool.run(static_cast<int>(plan.cuts.size()) - 1, [&](int task, int thread) {
    Worker worker(attention, threads + thread * thread_floats, shared);
    worker.run(plan.jobs, plan.cuts[task], plan.cuts[task + 1]);
  });
}

}  // namespace treadle::cpu
