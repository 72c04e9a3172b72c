#include "engine/engine.h"

#include <gmock/gmock.h>

#include <future>
#include <latch>
#include <thread>

#include "support/reply.h"
#include "support/rotating_mask.h"
#include "support/test_executor.h"

namespace treadle::test {
namespace {

using testing::HasSubstr;
using testing::Optional;
using testing::ThrowsMessage;

std::unique_ptr<Executor> executor(TestExecutorOptions options = {}) {
  return std::make_unique<TestExecutor>(std::move(options));
}

Request request(int max_tokens, uint64_t seed = 0) {
  return {.prompt = {1, 2, 3}, .sampling = {.seed = seed}, .max_tokens = max_tokens};
}

/// Submits a request. The future gives its last update.
std::future<Update> submit(Engine& engine, Request request) {
  const auto last = std::make_shared<std::promise<Update>>();
  engine.submit(std::move(request), [last](Update update) {
    if (update.finish) last->set_value(std::move(update));
  });
  return last->get_future();
}

/// Holds the device in its first step until opened.
struct Gate {
  std::function<void(const Step&)> hook() {
    return [this](const Step&) {
      if (!std::exchange(passed, true)) reached.count_down();
      open.wait();
    };
  }

  bool passed = false;
  std::latch reached{1};
  std::latch open{1};
};

TEST(Engine, PlansABatchTogetherAndHasCountedItByTheLastUpdate) {
  Engine engine(executor(), {.lookup_speculation = false});
  run_all(engine, {request(5), request(5), request(5)});
  const EngineStats stats = engine.stats();
  EXPECT_EQ(stats.steps, 5);
  EXPECT_EQ(stats.prompt_tokens, 9);
  EXPECT_EQ(stats.generated_tokens, 15);
  EXPECT_EQ(stats.running + stats.waiting + stats.used_pages, 0);
}

TEST(Engine, RequestsWithoutASeedDiffer) {
  Engine engine(executor(), {});
  const Request unseeded{.prompt = {1}, .max_tokens = 30};
  const auto replies = run_all(engine, {unseeded, unseeded});
  EXPECT_NE(replies[0].tokens, replies[1].tokens);
}

TEST(Engine, TakesAllOfABatchOrNone) {
  Gate gate;
  Engine engine(executor({.before_step = gate.hook()}), {.max_waiting = 2});
  submit(engine, request(1));
  gate.reached.wait();
  EXPECT_THROW(run_all(engine, {request(1), request(-1)}), InvalidArgument);
  EXPECT_THROW(run_all(engine, {request(1), request(1), request(1)}), InvalidArgument);
  EXPECT_EQ(engine.stats().waiting, 0);
  submit(engine, request(1));
  EXPECT_THROW(run_all(engine, {request(1), request(1)}), Overloaded);
  auto last = submit(engine, request(1));
  EXPECT_THROW(submit(engine, request(1)), Overloaded);
  gate.open.count_down();
  EXPECT_EQ(last.get().finish, FinishReason::length);
}

TEST(Engine, ReportsHowLongARequestWaitedToRun) {
  Gate gate;
  Engine engine(executor({.max_sequences = 1, .before_step = gate.hook()}), {});
  submit(engine, request(1));
  gate.reached.wait();
  auto second = submit(engine, request(1));
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  gate.open.count_down();
  EXPECT_GE(second.get().queue_seconds, 0.02F);
}

TEST(Engine, MasksOfALargeBatchAllHold) {
  Engine engine(executor({.max_sequences = 40}), {.draft_costs = {.verify = 0.001F}});
  std::vector<Request> requests;
  for (int seed = 0; seed < 40; ++seed) {
    requests.emplace_back(request(30, seed)).mask = std::make_shared<RotatingMask>();
  }
  for (const Reply& reply : run_all(engine, requests)) {
    ASSERT_EQ(reply.tokens.size(), 30);
    for (size_t n = 0; n < 30; ++n) {
      EXPECT_TRUE(RotatingMask::allows(std::span(reply.tokens).first(n), reply.tokens[n]));
    }
  }
  EXPECT_GT(engine.stats().drafts, 0);
}

TEST(Engine, SlowMasksAreDeferredAndChangeNoReply) {
  struct SlowMask final : TokenMask {
    void allow(std::span<const TokenId> output, std::span<const TokenId> drafts,
               std::span<uint32_t> masks) override {
      std::this_thread::sleep_for(std::chrono::milliseconds(3));
      RotatingMask().allow(output, drafts, masks);
    }
  };
  const auto run_masked = [](std::chrono::milliseconds limit, bool expect_preemptions) {
    Engine engine(executor(), {.mask_time_limit = limit});
    std::vector<Request> requests;
    for (int seed = 0; seed < 4; ++seed) {
      requests.emplace_back(request(10, seed)).mask = std::make_shared<SlowMask>();
    }
    std::vector<std::vector<TokenId>> outputs;
    for (const Reply& reply : run_all(engine, requests)) outputs.push_back(reply.tokens);
    EXPECT_EQ(engine.stats().preemptions > 0, expect_preemptions);
    return outputs;
  };
  EXPECT_EQ(run_masked(std::chrono::milliseconds(1), true),
            run_masked(std::chrono::hours(1), false));
}

TEST(Engine, AHandlerMaySubmitAndCancel) {
  Engine engine(executor(), {});
  std::promise<std::future<Update>> next;
  engine.submit(request(4000), [&](const Update& update) {
    engine.cancel(RequestId{0});
    if (update.finish == FinishReason::cancelled) next.set_value(submit(engine, request(2)));
  });
  EXPECT_EQ(next.get_future().get().get().finish, FinishReason::length);
}

TEST(Engine, AHandlerThatThrowsLosesOnlyItsRequest) {
  std::promise<FinishReason> finish;
  Engine engine(executor(), {});
  engine.submit(request(4000), [&](const Update& update) {
    if (!update.finish) throw Error("broken handler");
    finish.set_value(*update.finish);
  });
  EXPECT_EQ(finish.get_future().get(), FinishReason::cancelled);
  EXPECT_EQ(submit(engine, request(2)).get().finish, FinishReason::length);
}

TEST(Engine, ADeviceFaultFailsEveryRequest) {
  const auto fault = [steps = 0](const Step&) mutable {
    if (++steps == 3) throw Error("the device fell over");
  };
  Engine engine(executor({.max_sequences = 1, .before_step = fault}),
                {.lookup_speculation = false});
  EXPECT_FALSE(engine.fault());
  const auto replies = run_all(engine, {request(10), request(10)});
  EXPECT_EQ(replies[0].tokens.size(), 2);
  for (const Reply& reply : replies) {
    EXPECT_EQ(reply.finish, FinishReason::error);
    EXPECT_EQ(reply.error, "the device fell over");
  }
  EXPECT_THAT(engine.fault(), Optional(HasSubstr("fell over")));
  EXPECT_THAT([&] { submit(engine, request(1)); }, ThrowsMessage<Error>(HasSubstr("fell over")));
}

TEST(Engine, AStepThatDoesNotEndIsAFaultUntilItDoes) {
  Gate gate;
  Engine engine(executor({.before_step = gate.hook()}), {.step_timeout = {}});
  EXPECT_FALSE(engine.fault());
  auto last = submit(engine, request(1));
  gate.reached.wait();
  EXPECT_THAT(engine.fault(), Optional(HasSubstr("a step has run")));
  gate.open.count_down();
  last.get();
  while (engine.fault()) std::this_thread::yield();
}

TEST(Engine, ClosingGivesEveryRequestALastUpdate) {
  std::vector<std::future<Update>> lasts;
  {
    Engine engine(executor({.max_sequences = 1}), {.lookup_speculation = false});
    for (int i = 0; i < 100; ++i) lasts.push_back(submit(engine, request(4000)));
  }
  EXPECT_EQ(lasts.back().get().finish, FinishReason::cancelled);
  lasts.pop_back();
  for (auto& last : lasts) EXPECT_TRUE(last.get().finish);
}

TEST(Engine, ServesManyThreads) {
  Engine engine(executor({.page_size = 4, .page_count = 30, .window = 5}), {.reserve_tokens = 0});
  std::vector<std::jthread> threads(8);
  for (uint64_t seed = 0; seed < 8; ++seed) {
    threads[seed] = std::jthread([&engine, seed] {
      const auto alone = run_all(engine, {request(40, seed)})[0].tokens;
      for (int round = 0; round < 20; ++round) {
        engine.cancel(engine.submit(request(40, seed), [](const Update&) {}));
        EXPECT_EQ(run_all(engine, {request(40, seed)})[0].tokens, alone);
      }
    });
  }
}

TEST(Engine, RefusesADraftModelWithAnotherVocabulary) {
  EXPECT_THAT([] { Engine(executor(), {}, executor({.vocabulary = 999})); },
              ThrowsMessage<InvalidArgument>(HasSubstr("999")));
}

}  // namespace
}  // namespace treadle::test
