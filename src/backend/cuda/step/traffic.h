#pragma once

#include <map>
#include <string_view>

#include "backend/cuda/step/step_plan.h"

namespace treadle::cuda {

/// Counts the bytes that steps have to read, by the kernel that reads them.
class Traffic {
 public:
  using Bytes = std::map<std::string_view, int64_t>;

  explicit Traffic(const Program& program);

  void add_step(const StepShape& shape, const StepPlanner& planner);

  /// `experts_used` is the total over the steps added and their routed blocks.
  Bytes bytes(int64_t experts_used) const;
  ExecutorCounters counters(int64_t experts_used) const;

 private:
  /// Blocks that a step runs either all of or none.
  struct Part {
    void count(std::string_view name, const PackedLinear& linear);
    void count(const AttentionOp& op);
    void count(const DeltaNetOp& op);
    void count(const MlpOp& op);
    void count(const ExpertsOp& op);
    void count(const SideOp& op);

    Bytes each_step;
    Bytes each_expert;  ///< Summed over the routed blocks.
    int routed_blocks = 0;
    int64_t steps = 0;
  };

  Part body_;
  Part tail_;                ///< With the head.
  int64_t state_bytes_ = 0;  ///< A slot's recurrent state, read and written back.
  int64_t delta_runs_ = 0;
  int64_t delta_scans_ = 0;
  int64_t cache_bytes_[2] = {};
};

}  // namespace treadle::cuda
