#pragma once

// The calls that instrumented code, which includes xgrammar, makes to the calling thread's
// WorkBudget. Without one they have no effect. This header is also compiled as C++17.

#include <cstdint>
#include <functional>
#include <vector>

namespace treadle::grammar {

/// Work units that this thread may still use before it calls `run_checkpoint`.
inline thread_local int64_t units_until_checkpoint = 0;
/// Bytes allocated minus bytes freed on this thread since its last checkpoint.
inline thread_local int64_t unreported_bytes = 0;

/// Reports this thread's usage to its budget. Throws if that is exceeded or cancelled.
void run_checkpoint();

/// One unit is about one iteration of a short loop.
inline void charge_work(int64_t unit_count) {
  if ((units_until_checkpoint -= unit_count) < 0) [[unlikely]] {  // NOLINT(*-assignment-in-if-*)
    run_checkpoint();
  }
}

/// Runs `tasks` on `thread_count` threads, which all use the calling thread's budget. The first
/// exception skips the remaining tasks and is rethrown.
void run_tasks(const std::vector<std::function<void()>>& tasks, int thread_count);

}  // namespace treadle::grammar
