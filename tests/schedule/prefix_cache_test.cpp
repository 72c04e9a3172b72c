#include "schedule/harness.h"

namespace treadle::test {
namespace {

/// The parameter is the window: every case must hold with rings and without. Pages hold 16.
class PrefixCache : public testing::TestWithParam<int> {
 protected:
  Harness harness{{.window = GetParam()}};
};

TEST_P(PrefixCache, ARepeatedPromptRunsOnlyItsLastPage) {
  for (const int length : {95, 96, 97}) {
    const Request request = greedy(run_of(length, length), 40);
    const Reply& cold = harness.run(request);
    const Reply& warm = harness.run(request);
    EXPECT_EQ(cold.cached_tokens, 0);
    EXPECT_EQ(warm.cached_tokens, (length - 1) / 16 * 16);
    EXPECT_EQ(warm.logprobs, cold.logprobs);
  }
}

TEST_P(PrefixCache, TheNextTurnReusesTheReply) {
  const auto history = join(run_of(0, 100), harness.run(greedy(run_of(0, 100), 70)).tokens);
  EXPECT_EQ(harness.run(greedy(join(history, run_of(500, 30)), 1)).cached_tokens, 160);
}

TEST_P(PrefixCache, ATurnThatDropsTheReplyReusesThePrompt) {
  std::vector<TokenId> history = run_of(0, 300);
  harness.run(greedy(history, 200));
  for (int turn = 0; turn < 4; ++turn) {
    const int shared = static_cast<int>(history.size()) / 16 * 16;
    history = join(history, run_of(500 + turn, 50));
    EXPECT_EQ(harness.run(greedy(history, 200)).cached_tokens, shared);
  }
}

TEST_P(PrefixCache, ThePromptOfALongReplyOutlastsTheTrafficMeanwhile) {
  const RequestId id = harness.add(greedy(run_of(0, 100), 300));
  for (TokenId first = 200; !harness.replies[id].finish; ++first) {
    harness.add(greedy(run_of(first, 20), 1));
    harness.step();
  }
  EXPECT_EQ(harness.run(greedy(run_of(0, 150), 1)).cached_tokens, 96);
}

TEST_P(PrefixCache, RequestsThatArriveTogetherComputeTheirSystemPromptOnce) {
  // The first one's own part is longer than a step, and there are more of them than can run.
  for (int i = 0; i < 40; ++i) harness.add(greedy(join(run_of(0, 160), run_of(200 + i, 300)), 1));
  harness.drain();
  EXPECT_EQ(harness.tokens_run(), 160 + 40 * 300);
}

TEST_P(PrefixCache, ChoicesOfOnePromptComputeItOnce) {
  for (int i = 0; i < 8; ++i) harness.add({.prompt = run_of(0, 100), .max_tokens = 1});
  harness.drain();
  EXPECT_EQ(harness.tokens_run(), 96 + 8 * 4);
}

TEST_P(PrefixCache, RingsGetASnapshotWhereRequestsHaveDiverged) {
  const auto ask = [&](TokenId question) {
    return harness.run(greedy(join(run_of(0, 100), run_of(question, 100)), 5)).cached_tokens;
  };
  EXPECT_EQ(ask(200), 0);
  EXPECT_EQ(ask(400), GetParam() > 0 ? 0 : 96);
  EXPECT_EQ(ask(600), 96);
}

TEST_P(PrefixCache, PartitionsShareNothingEvenWhenTheyArriveTogether) {
  for (const char* partition : {"a", "b", "c"}) {
    harness.add({.prompt = run_of(0, 100), .max_tokens = 1, .cache_partition = partition});
  }
  harness.drain();
  EXPECT_EQ(harness.scheduler.stats().cached_tokens, 0);
  EXPECT_EQ(harness.step_tokens.front(), 256);
}

TEST_P(PrefixCache, ACancelledPrefillIsNotLost) {
  const RequestId id = harness.add(greedy(run_of(0, 900), 1));
  harness.step();
  harness.scheduler.cancel(id);
  harness.drain();
  EXPECT_EQ(harness.run(greedy(run_of(0, 900), 1)).cached_tokens, 512);
}

TEST_P(PrefixCache, PromptLogprobsCoverACachedPrompt) {
  harness.run(greedy(run_of(0, 100), 1));
  const Reply& reply =
      harness.run({.prompt = run_of(0, 100), .max_tokens = 0, .prompt_logprobs = true});
  EXPECT_EQ(reply.prompt_logprobs.size(), 99);
  EXPECT_TRUE(reply.tokens.empty());
}

TEST_P(PrefixCache, CanBeTurnedOff) {
  Harness plain({.window = GetParam()}, {.prefix_caching = false});
  plain.run(greedy(run_of(0, 100), 1));
  EXPECT_EQ(plain.run(greedy(run_of(0, 100), 1)).cached_tokens, 0);
}

INSTANTIATE_TEST_SUITE_P(Windows, PrefixCache, testing::Values(0, 15, 16, 17, 128));

/// The parameter is the chunk.
class RecurrentCache : public testing::TestWithParam<int> {
 protected:
  TestExecutorOptions device{.recurrent = true, .state_chunk = GetParam()};
  Harness harness{device};
  int grain = std::max(GetParam(), 16);
};

TEST_P(RecurrentCache, TheNextTurnReusesThePromptThoughItsLastTokensChange) {
  std::vector<TokenId> history = run_of(0, 250);
  for (int turn = 0; turn < 20; ++turn) {
    const int earlier = std::ssize(history) - 37;
    const Reply& reply = harness.run(greedy(join(history, {990, 991, 992, 993}), 100));
    EXPECT_GT(reply.cached_tokens, turn == 0 ? -1 : earlier - 16 - grain);
    history = join(history, run_of(500 + turn, 37));
  }
}

TEST_P(RecurrentCache, RequestsThatArriveTogetherComputeTheirSystemPromptOnce) {
  for (int i = 0; i < 40; ++i) harness.add(greedy(join(run_of(0, 200), run_of(300 + i, 300)), 1));
  harness.drain();
  EXPECT_EQ(harness.tokens_run(), 192 + 40 * 308);
}

TEST_P(RecurrentCache, ChunksTakeAPromptAndItsSnapshotInOneStep) {
  int steps = 0;
  device.before_step = [&](const Step&) { ++steps; };
  Harness counted(device);
  counted.run(greedy(run_of(100, 100), 1));
  EXPECT_EQ(steps, GetParam() == 0 ? 2 : 1);
  EXPECT_EQ(counted.run(greedy(run_of(100, 100), 1)).cached_tokens, 84 / grain * grain);
}

TEST_P(RecurrentCache, ChoicesOfOnePromptComputeItOnce) {
  for (int i = 0; i < 8; ++i) harness.add({.prompt = run_of(0, 132), .max_tokens = 1});
  harness.drain();
  EXPECT_EQ(harness.tokens_run(), 128 + 8 * 4);
}

TEST_P(RecurrentCache, AReplyIsNotOfferedToAPromptThatWouldChunkIt) {
  // The first request's state stops at the end of a chunk.
  const auto history = join(run_of(0, 100), harness.run(greedy(run_of(0, 100), 93)).tokens);
  EXPECT_EQ(harness.run(greedy(join(history, run_of(500, 30)), 1)).cached_tokens,
            GetParam() == 0 ? 192 : 84 / grain * grain);
}

TEST_P(RecurrentCache, ShortPromptsDoNotStarveOneThatNeedsRoomForAChunk) {
  device.max_step_tokens = 64;
  Harness narrow(device);
  narrow.add(greedy(run_of(0, 5), 20));
  narrow.step();
  const RequestId id = narrow.add(greedy(run_of(0, 300), 1));
  for (int step = 0; step < 60; ++step) {
    narrow.add(greedy(run_of(400 + step, 5), 20));
    narrow.step();
  }
  EXPECT_TRUE(narrow.replies[id].finish);
}

INSTANTIATE_TEST_SUITE_P(Chunks, RecurrentCache, testing::Values(0, 16, 64));

}  // namespace
}  // namespace treadle::test
