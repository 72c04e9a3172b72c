#pragma once

#include <chrono>
#include <optional>
#include <span>

#include "base/thread_pool.h"
#include "schedule/mask_job.h"

namespace treadle {

/// Runs a step's mask jobs, and bounds the time for which slow ones hold up the step.
///
/// The tenants that have jobs get equal parts of `time_limit` on each thread. Once a tenant's slow
/// jobs have used up its part, its other jobs are deferred to a later step.
class MaskRunner {
 public:
  explicit MaskRunner(std::chrono::nanoseconds time_limit) : time_limit_(time_limit) {}

  void run(std::span<const MaskJob> jobs);

 private:
  std::chrono::nanoseconds time_limit_;
  std::optional<ThreadPool> threads_;  ///< Started by the first step that has many jobs.
};

}  // namespace treadle
