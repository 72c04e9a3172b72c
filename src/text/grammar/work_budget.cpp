#include "text/grammar/work_budget.h"

#include <utility>

#include "base/error.h"
#include "base/thread_pool.h"
#include "text/grammar/checkpoint.h"

namespace treadle::grammar {
namespace {

/// In work units: about 0.1 ms.
constexpr int64_t kCheckpointInterval = 1 << 16;

thread_local WorkBudget* current_budget = nullptr;

/// Adds this thread's usage to its budget and starts a new checkpoint interval.
void report_usage() {
  const int64_t work_units =
      kCheckpointInterval - std::exchange(units_until_checkpoint, kCheckpointInterval);
  const int64_t bytes = std::exchange(unreported_bytes, 0);
  if (current_budget) current_budget->add_usage(work_units, bytes);
}

}  // namespace

WorkBudget::Scope::Scope(WorkBudget* budget) : outer_budget_(current_budget) {
  report_usage();
  current_budget = budget;
}

WorkBudget::Scope::~Scope() {
  report_usage();
  current_budget = outer_budget_;
}

void WorkBudget::add_usage(int64_t work_units, int64_t bytes) {
  work_units_ += work_units;
  bytes_ += bytes;
}

void WorkBudget::check_limits() const {
  throw_if_cancelled(stop_token_);
  if (work_units_ > limits_.max_work_units) {
    fail<InvalidArgument>("{} (work limit exceeded)", limits_.error_message);
  }
  if (bytes_ > limits_.max_bytes) {
    fail<InvalidArgument>("{} (memory limit exceeded)", limits_.error_message);
  }
}

void throw_if_cancelled(const std::stop_token& stop_token) {
  if (stop_token.stop_requested()) fail("the grammar compilation was cancelled");
}

void run_checkpoint() {
  report_usage();
  if (current_budget) current_budget->check_limits();
}

void run_tasks(const std::vector<std::function<void()>>& tasks, int thread_count) {
  WorkBudget* const budget = current_budget;
  ThreadPool(thread_count).run(static_cast<int>(tasks.size()), [&](int index, int /*thread*/) {
    const WorkBudget::Scope scope(budget);
    run_checkpoint();
    tasks[index]();
  });
}

}  // namespace treadle::grammar
