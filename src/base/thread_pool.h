#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

#include "base/integers.h"

namespace treadle {

/// Where part `index` begins, of `total` things in `parts` nearly equal parts.
template <class T>
constexpr T part_start(T total, int64_t parts, int64_t index) {
  return static_cast<T>(static_cast<int64_t>(total) * index / parts);
}

/// Runs of memory that a thread will soon read side by side. They need not stay mapped.
struct Lookahead {
  std::array<const std::byte*, 4> streams{};
  size_t bytes = 0;  ///< Of each.
  size_t fetched = 0;
};

/// Runs loops on several threads, of which the caller is one. Workers poll for no more than a
/// millisecond after a loop, since the next usually follows at once, and then sleep.
class ThreadPool {
 public:
  /// Zero takes every processor that this process may use.
  explicit ThreadPool(int threads = 0);
  ~ThreadPool();

  int size() const { return static_cast<int>(seats_.size()); }

  /// Calls `body(task, thread)` for each task in [0, tasks), and returns when all are done. Thread
  /// i takes task i unless it is late, and the tasks from `size()` on are handed out in order. If a
  /// task throws, those not yet begun are skipped and the exception is thrown here. One loop runs
  /// at a time: a task may begin another only if it is its loop's only one.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks == 1) return body(0, 0);
    run({tasks, &body, [](const void* erased, int task, int thread) {
           (*static_cast<const Body*>(erased))(task, thread);
         }});
  }

  /// Calls `body(index)` for each index in [0, count), where one call is too little for a task.
  template <class Body>
  void for_each(int count, const Body& body) {
    const int run_length = std::clamp(ceil_div(count, size()), 2, 8);
    run(ceil_div(count, run_length), [&](int task, int) {
      const int end = std::min(count, (task + 1) * run_length);
      for (int index = task * run_length; index < end; ++index) body(index);
    });
  }

  /// From a task: has its thread fetch these in turn whenever it waits, which keeps memory busy
  /// between loops. They replace the last two, but what was then `later` is not fetched twice.
  void fetch_when_idle(int thread, Lookahead soon, const Lookahead& later) {
    std::array<Lookahead, 2>& ahead = seats_[thread].ahead;
    if (soon.streams == ahead[1].streams) soon.fetched = ahead[1].fetched;
    ahead = {soon, later};
  }

 private:
  struct Loop {
    int tasks = 0;
    const void* body = nullptr;
    void (*call)(const void* body, int task, int thread) = nullptr;
  };

  /// What became of a thread's first task. Only the caller makes offers.
  enum class Offer : int { none, open, taken };

  /// Each thread polls a cache line of its own, so that none queues to write a shared one.
  struct Seat {
    alignas(128) std::atomic<Offer> offer = Offer::none;
    alignas(128) std::array<Lookahead, 2> ahead;

    bool answer(Offer outcome);
  };

  void run(const Loop& loop);
  void call(int task, int thread);
  void take_tasks(int thread);
  void serve(int thread);
  void stop();

  std::vector<Seat> seats_;
  std::exception_ptr error_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> stopping_ = false;
  alignas(64) Loop loop_;
  alignas(64) std::atomic<int> next_task_ = 0;
  alignas(64) std::atomic<uint32_t> loops_begun_ = 0;  ///< Workers sleep on it.
  std::vector<std::jthread> workers_;
};

}  // namespace treadle
