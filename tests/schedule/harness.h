#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <numeric>
#include <vector>

#include "schedule/scheduler.h"
#include "support/reply.h"
#include "support/test_executor.h"

namespace treadle::test {

/// `count` tokens that count up from `first`, and so never repeat.
inline std::vector<TokenId> run_of(TokenId first, int count) {
  std::vector<TokenId> tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

inline std::vector<TokenId> join(std::vector<TokenId> head, const std::vector<TokenId>& tail) {
  head.insert(head.end(), tail.begin(), tail.end());
  return head;
}

inline Request greedy(std::vector<TokenId> prompt, int max_tokens) {
  return {.prompt = std::move(prompt),
          .sampling = {.temperature = 0, .logprobs = 0},
          .max_tokens = max_tokens};
}

/// Drives a scheduler on the test executor as the engine does, but on the caller's thread.
class Harness {
 public:
  explicit Harness(const TestExecutorOptions& device, const SchedulerOptions& options = {})
      : executor(device), scheduler(executor.layout(), options) {}

  RequestId add(Request request) { return add_group(*make_group(std::move(request))); }

  /// Returns the id of the first choice.
  RequestId add_group(RequestGroup request) {
    validate(request, executor.layout());
    const RequestId id{replies.size()};
    for (int i = 0; i < request.get_choice_count(); ++i) replies[RequestId{replies.size()}] = {};
    scheduler.add(id, std::make_shared<const RequestGroup>(std::move(request)), index_of(id));
    return id;
  }

  /// Submits up to `depth` steps ahead and retires one. Returns false if there was no work.
  bool step(int depth = Executor::kStepsInFlight) {
    do {
      while (scheduler.steps_in_flight() < depth) {
        const Step* step = scheduler.plan();
        if (step == nullptr) break;
        executor.submit(*step);
        step_tokens.push_back(static_cast<int>(step->tokens.size()));
        steps_ahead += scheduler.steps_in_flight() - 1;
      }
    } while (fill_masks());
    const bool busy = scheduler.steps_in_flight() > 0;
    if (busy) scheduler.retire(executor.wait());
    for (const auto& [id, update] : scheduler.deliveries()) {
      EXPECT_FALSE(replies[id].finish) << "an update came after the last";
      replies[id].add(update);
    }
    scheduler.deliveries().clear();
    return busy;
  }

  bool fill_masks() {
    const auto jobs = scheduler.take_mask_jobs();
    for (const MaskJob& job : jobs) defers_mask() ? job.defer() : job.run();
    if (!jobs.empty()) executor.masks_ready();
    return !jobs.empty();
  }

  /// Runs until idle, when every page and slot must have come back.
  void drain() {
    while (step()) {
    }
    EXPECT_EQ(scheduler.stats().running + scheduler.stats().waiting, 0);
    EXPECT_EQ(scheduler.cache().held_pages(), 0);
    EXPECT_EQ(scheduler.cache().held_slots(), 0);
  }

  const Reply& run(Request request) {
    const RequestId id = add(std::move(request));
    drain();
    return replies[id];
  }

  int tokens_run() const { return std::reduce(step_tokens.begin(), step_tokens.end()); }

  TestExecutor executor;
  Scheduler scheduler;
  std::function<bool()> defers_mask = [] { return false; };
  std::map<RequestId, Reply> replies;
  std::vector<int> step_tokens;  ///< Of each step submitted.
  int steps_ahead = 0;           ///< Those submitted while another was in flight.
};

}  // namespace treadle::test
