#include <gmock/gmock.h>

#include "schedule/harness.h"
#include "support/rotating_mask.h"

namespace treadle::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Batching, PacksPromptsAndRunsAStepAhead) {
  Harness harness({.max_step_tokens = 64});
  for (const int first : {0, 100, 200}) harness.add(greedy(run_of(first, 30), 3));
  harness.drain();
  // No step is spent on a token past max_tokens.
  EXPECT_THAT(harness.step_tokens, ElementsAre(64, 26 + 2, 3, 1));
  EXPECT_EQ(harness.steps_ahead, 3);
}

TEST(Batching, AStreamGetsATokenWithEveryChunkOfALongPrompt) {
  Harness harness({.max_step_tokens = 32});
  const RequestId stream = harness.add(greedy({1, 2, 3}, 100));
  const RequestId large = harness.add(greedy(run_of(0, 900), 1));
  for (size_t steps = 1; !harness.replies[large].finish; ++steps) {
    harness.step();
    EXPECT_EQ(harness.replies[stream].tokens.size(), steps);
  }
  EXPECT_EQ(harness.replies[stream].tokens.size(), 30);
}

TEST(Batching, CancelsInEveryPhase) {
  Harness harness({.max_sequences = 3, .max_step_tokens = 32});
  const RequestId decoding = harness.add(greedy({1, 2, 3}, 100));
  const RequestId prefilling = harness.add(greedy(run_of(0, 900), 100));
  const RequestId following = harness.add(greedy(run_of(0, 800), 100));
  const RequestId queued = harness.add(greedy({4, 5, 6}, 100));
  harness.step();
  harness.step();
  const int tokens_before = harness.tokens_run();
  for (const RequestId id : {queued, following, prefilling, decoding, decoding}) {
    harness.scheduler.cancel(id);
  }
  harness.drain();
  for (const auto& [id, reply] : harness.replies) EXPECT_EQ(reply.finish, FinishReason::cancelled);
  EXPECT_EQ(harness.replies[decoding].tokens.size(), 2);
  EXPECT_EQ(harness.tokens_run(), tokens_before);
}

TEST(Batching, AFailedRowFailsOnlyItsRequest) {
  Harness harness({.script = [](std::span<const TokenId> context, int) {
    return context[0] == 13 && context.size() == 5 ? -1 : 7;
  }});
  const RequestId bad = harness.add(greedy({13, 1, 2}, 10));
  const RequestId good = harness.add(greedy({14, 1, 2}, 10));
  harness.drain();
  EXPECT_EQ(harness.replies[bad].finish, FinishReason::error);
  EXPECT_THAT(harness.replies[bad].error, HasSubstr("NaN"));
  EXPECT_THAT(harness.replies[bad].tokens, ElementsAre(7, 7));
  EXPECT_EQ(harness.replies[good].tokens.size(), 10);
}

TEST(Masks, AreMadeWhileTheirStepRunsAhead) {
  Harness harness({});
  harness.run({.prompt = {1}, .max_tokens = 100, .mask = std::make_shared<RotatingMask>()});
  EXPECT_EQ(harness.steps_ahead, 99);
}

TEST(Masks, OneThatThrowsFailsOnlyItsRequest) {
  struct Broken final : TokenMask {
    void allow(std::span<const TokenId> output, std::span<const TokenId> /*drafts*/,
               std::span<uint32_t> masks) override {
      masks[0] = 1 << 5;
      if (output.size() == 2) throw Error("the mask broke");
    }
  };
  Harness harness({});
  const RequestId bad = harness.add({.prompt = {1}, .mask = std::make_shared<Broken>()});
  EXPECT_EQ(harness.run(greedy({1}, 10)).tokens.size(), 10);
  EXPECT_THAT(harness.replies[bad].tokens, ElementsAre(5, 5));
  EXPECT_EQ(harness.replies[bad].error, "the mask broke");
}

TEST(Batching, WithoutMaxTokensASequenceFillsTheContext) {
  Harness harness({.max_model_len = 50});
  const Reply& reply = harness.run({.prompt = run_of(0, 20)});
  EXPECT_EQ(reply.tokens.size(), 30);
  EXPECT_EQ(reply.finish, FinishReason::length);
}

TEST(Preemption, TheOldestNeverWaitsAndLittleIsRecomputed) {
  Harness harness({.page_count = 40}, {.prefix_caching = false, .reserve_tokens = 64});
  for (int i = 0; i < 30; ++i) harness.add(greedy(run_of(i, 20), 200));
  for (size_t steps = 1; steps <= 200; ++steps) {
    harness.step();
    EXPECT_EQ(harness.replies[RequestId{0}].tokens.size(), steps);
  }
  harness.drain();
  EXPECT_GT(harness.scheduler.stats().preemptions, 0);
  EXPECT_LE(harness.scheduler.stats().preemptions, 30);
  EXPECT_LT(harness.tokens_run(), 30 * 220 * 3 / 2);
}

TEST(Preemption, ASequenceResumesFromItsCachedPagesAndSnapshot) {
  // They fill the cache at 80 tokens each, and the older then needs one more page.
  Harness harness({.page_count = 10, .window = 8});
  harness.add(greedy(run_of(0, 20), 70));
  harness.add(greedy(run_of(100, 20), 70));
  harness.drain();
  EXPECT_EQ(harness.scheduler.stats().preemptions, 1);
  EXPECT_EQ(harness.tokens_run(), 2 * 89 + 16);
}

TEST(Preemption, SmallRequestsDoNotStarveALargeOne) {
  Harness harness({.page_count = 10});
  harness.add(greedy(run_of(0, 20), 10));
  const RequestId large = harness.add(greedy(run_of(100, 150), 1));
  for (int i = 0; i < 12; ++i) {
    harness.add(greedy(run_of(300 + i, 20), 10));
    harness.step();
  }
  EXPECT_EQ(harness.replies[large].finish, FinishReason::length);
}

auto refusal(Request request, TestExecutorOptions device = {.max_model_len = 100}) {
  return [request = std::move(request), layout = TestExecutor(std::move(device)).layout()] {
    validate(*make_group(request), layout);
  };
}

template <class... Parts>
auto says(Parts... parts) {
  return ThrowsMessage<InvalidArgument>(AllOf(HasSubstr(parts)...));
}

TEST(Validation, NamesTheCause) {
  EXPECT_THAT(refusal({}), says("at least one token"));
  EXPECT_THAT(refusal({.prompt = run_of(0, 123)}), says("123 tokens", "context length is 100"));
  EXPECT_THAT(refusal({.prompt = run_of(0, 100)}), says("has 100 tokens"));
  EXPECT_THAT(refusal(greedy(run_of(0, 60), 41)), says("60 tokens", "is 41", "at most 40"));
  EXPECT_THAT(refusal(greedy({1}, INT32_MAX)), says("at most 99"));
  EXPECT_THAT(refusal(greedy({1}, -1)), says("max_tokens", "-1"));
  EXPECT_THAT(refusal(greedy({1, 1000}, 1)), says("id 1000", "position 1", "999"));
  EXPECT_THAT(refusal(greedy({-1}, 1)), says("id -1"));
  EXPECT_THAT(refusal({.prompt = {1}, .sampling = {.temperature = -1}}), says("temperature"));
  EXPECT_THAT(refusal({.prompt = {1}, .sampling = {.min_tokens = 6}, .max_tokens = 5}),
              says("min_tokens"));
  EXPECT_THAT(refusal(greedy(run_of(0, 40), 1), {.page_count = 2}), says("cache holds only 32"));
  EXPECT_NO_THROW(refusal(greedy(run_of(0, 60), 40))());
  EXPECT_NO_THROW(refusal(greedy(run_of(0, 100), 0))());
}

}  // namespace
}  // namespace treadle::test
