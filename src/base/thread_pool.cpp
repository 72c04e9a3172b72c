#include "base/thread_pool.h"

#include <hwy/cache_control.h>

#include <chrono>
#include <ranges>
#include <span>
#include <utility>

#include "base/machine.h"

namespace treadle {
namespace {

/// Fetches a little of what is left.
void fetch_some(std::span<Lookahead> all) {
  constexpr size_t kLine = 64;
  const auto ahead =
      std::ranges::find_if(all, [](const Lookahead& each) { return each.fetched < each.bytes; });
  if (ahead == all.end()) return;
  for (int turn = 0; turn < 4; ++turn, ahead->fetched += kLine) {
    for (const std::byte* stream : ahead->streams)
      __builtin_prefetch(stream + ahead->fetched, 0, 2);
  }
}

/// Says whether `ready()` came true within a millisecond. Waking a sleeper takes longer than many
/// whole loops do, so threads poll before they sleep.
bool poll(std::span<Lookahead> ahead, const auto& ready) {
  using Clock = std::chrono::steady_clock;
  if (ready()) return true;
  const auto deadline = Clock::now() + std::chrono::milliseconds(1);
  do {
    for (int turn = 0; turn < 64; ++turn) {
      fetch_some(ahead);
      hwy::Pause();
      if (ready()) return true;
    }
    // A thread that holds a task may be waiting for this processor.
    std::this_thread::yield();
  } while (Clock::now() < deadline);
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : seats_(threads == 0 ? usable_processors() : threads) {
  try {
    for (int thread = 1; thread < size(); ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++loops_begun_;
  loops_begun_.notify_all();
}

bool ThreadPool::Seat::answer(Offer outcome) {
  Offer open = Offer::open;
  return offer == open && offer.compare_exchange_strong(open, outcome);
}

void ThreadPool::run(const Loop& loop) {
  if (loop.tasks == 0) return;
  loop_ = loop;
  if (loop.tasks > size()) next_task_.store(size(), std::memory_order_relaxed);
  // From the last, so that a thread that has its offer also sees those of its successors.
  const auto offered = std::span(seats_).first(std::min(loop.tasks, size())).subspan(1);
  for (Seat& seat : std::views::reverse(offered)) {
    seat.offer.store(Offer::open, std::memory_order_release);
  }
  ++loops_begun_;
  loops_begun_.notify_all();
  take_tasks(0);
  for (Seat& seat : offered) {
    if (!poll(seats_[0].ahead, [&] { return seat.offer == Offer::none; })) {
      seat.offer.wait(Offer::taken);
    }
  }
  if (failed_) {
    failed_ = false;
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
}

void ThreadPool::call(int task, int thread) {
  try {
    if (!failed_) loop_.call(loop_.body, task, thread);
  } catch (...) {
    if (!failed_.exchange(true)) error_ = std::current_exception();
  }
}

/// The thread holds its own task throughout, which keeps the loop from ending.
void ThreadPool::take_tasks(int thread) {
  call(thread, thread);
  if (loop_.tasks > size()) {
    for (int task = next_task_++; task < loop_.tasks; task = next_task_++) call(task, thread);
  }
  // Each stands in for the late threads that follow it, so a loop never waits for one to wake.
  for (int late = thread + 1; late < size() && seats_[late].answer(Offer::none); ++late) {
    call(late, thread);
  }
}

void ThreadPool::serve(int thread) {
  Seat& seat = seats_[thread];
  const auto called = [&] { return seat.offer == Offer::open || stopping_; };
  while (!stopping_) {
    if (seat.answer(Offer::taken)) {
      take_tasks(thread);
      seat.offer = Offer::none;
      seat.offer.notify_one();
    } else if (!poll(seat.ahead, called)) {
      const uint32_t seen = loops_begun_;
      if (!called()) loops_begun_.wait(seen);
    }
  }
}

}  // namespace treadle
