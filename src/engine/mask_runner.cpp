#include "engine/mask_runner.h"

#include <algorithm>
#include <atomic>
#include <map>

#include "base/machine.h"

namespace treadle {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMaxJobsForOneThread = 8;
/// Only the time beyond this counts, so that a large batch of ordinary masks is never deferred.
constexpr std::chrono::milliseconds kFreeTimePerJob(1);

}  // namespace

void MaskRunner::run(std::span<const MaskJob> jobs) {
  const bool parallel = jobs.size() > kMaxJobsForOneThread;
  if (parallel && !threads_) threads_.emplace(std::clamp(usable_processors() / 2, 1, 8));

  std::map<int, std::atomic<Clock::rep>> tenant_times;
  for (const MaskJob& job : jobs) tenant_times.try_emplace(job.sequence->request->tenant);
  const Clock::duration tenant_limit =
      time_limit_ * (parallel ? threads_->size() : 1) / std::max<int>(tenant_times.size(), 1);

  const auto run_job = [&](const MaskJob& job) {
    std::atomic<Clock::rep>& used_time = tenant_times.at(job.sequence->request->tenant);
    if (used_time > tenant_limit.count()) return job.defer();
    const Clock::time_point start = Clock::now();
    job.run();
    used_time += std::max(Clock::now() - start - kFreeTimePerJob, Clock::duration()).count();
  };
  if (parallel) {
    threads_->run(std::ssize(jobs), [&](int index, int /*thread*/) { run_job(jobs[index]); });
  } else {
    std::ranges::for_each(jobs, run_job);
  }
}

}  // namespace treadle
