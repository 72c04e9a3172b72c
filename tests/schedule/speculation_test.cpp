#include <gmock/gmock.h>

#include "engine/model_drafter.h"
#include "schedule/harness.h"
#include "schedule/lookup_drafter.h"

namespace treadle::test {
namespace {

constexpr float kDense = 0.04F;
constexpr float kExperts = 0.3F;

TokenId copy_prompt(std::span<const TokenId> context, int prompt_length) {
  return context[context.size() - prompt_length];
}

TokenId count_up(std::span<const TokenId> context, int /*prompt_length*/) {
  return context.back() + 1;
}

TEST(DraftPolicy, ShortensWithDoubtAndLoad) {
  const auto count = [](float chance, float cost, int rows) {
    Forecast forecast;
    forecast.fill(chance);
    return choose_drafts(forecast, draft_price(cost, rows), kMaxDrafts).count;
  };
  EXPECT_EQ(count(0.95F, kDense, 1), kMaxDrafts);
  EXPECT_EQ(count(0.5F, kDense, 1), 3);
  EXPECT_EQ(count(0.5F, kExperts, 1), 1);
  EXPECT_EQ(count(0.25F, kExperts, 1), 0);
  EXPECT_EQ(count(0.95F, kDense, 1024), 0);
}

class Lookup : public testing::Test {
 protected:
  Harness make(const TestExecutorOptions& device, float cost = kDense) {
    return Harness(device, {.drafters = {&drafter}, .verify_cost = cost});
  }

  LookupDrafter drafter;
};

TEST_F(Lookup, CopyingTakesAFractionOfTheSteps) {
  Harness harness = make({.window = 8, .script = copy_prompt}, kExperts);
  EXPECT_EQ(harness.run(greedy(run_of(0, 300), 300)).tokens, run_of(0, 300));
  EXPECT_LT(harness.scheduler.stats().steps, 50);
}

TEST_F(Lookup, TextWithNoRepeatsAlwaysRunsAStepAhead) {
  Harness harness = make({.script = count_up});
  harness.run(greedy(run_of(0, 100), 500));
  EXPECT_EQ(harness.scheduler.stats().drafted_tokens, 0);
  EXPECT_EQ(harness.steps_ahead, 499);
}

TEST_F(Lookup, StopsTrustingMatchesThatNeverGoOnAndLearnsAgain) {
  // Every other token is 0, and what follows it is new, until the text starts to copy itself.
  Harness harness = make({.script = [](std::span<const TokenId> context, int) {
    const int position = static_cast<int>(context.size());
    return position >= 900 ? context[position - 900] : position % 2 * position;
  }});
  const RequestId id = harness.add(greedy({0, 1}, 1298));
  while (harness.replies[id].tokens.size() < 890) harness.step();
  EXPECT_LT(harness.scheduler.stats().drafted_tokens, 30);
  harness.drain();
  EXPECT_GT(harness.scheduler.stats().accepted_tokens, 330);
}

TEST_F(Lookup, EmitsNothingAfterAStopOrPastMaxTokens) {
  for (int last = 30; last < 40; ++last) {
    Harness harness = make({.script = copy_prompt});
    EXPECT_EQ(harness.run(greedy(run_of(0, 100), last)).tokens, run_of(0, last));
    const Reply& reply =
        harness.run({.prompt = run_of(0, 100), .sampling = {.stop_tokens = {last}}});
    EXPECT_EQ(reply.tokens, run_of(0, last + 1));
    EXPECT_EQ(reply.finish, FinishReason::stop);
    EXPECT_GT(harness.scheduler.stats().accepted_tokens, 40);
  }
}

TEST(RepeatFinder, ReadsALongPromptInPiecesAndThenATokenAtATime) {
  std::vector<TokenId> tokens = join(run_of(0, 10'000), run_of(9'000, 8));
  RepeatFinder finder;
  for (int piece = 0; piece < 9; ++piece) {
    EXPECT_EQ(finder.read(tokens, 1000), 1000);
    EXPECT_EQ(finder.forecast()[0], 0);
  }
  finder.read(tokens, 1000);
  tokens.push_back(9'008);
  EXPECT_EQ(finder.read(tokens, 0), 1);
  std::array<TokenId, 2> guesses{};
  finder.guess(tokens, guesses);
  EXPECT_THAT(guesses, testing::ElementsAre(9'009, 9'010));
}

struct DraftModelRun {
  SchedulerStats stats;
  int chained_rows = 0;
};

DraftModelRun run_with_draft_model(int error_period, const SamplingParams& sampling) {
  DraftModelRun run;
  ModelDrafter drafter(
      std::make_unique<TestExecutor>(TestExecutorOptions{.error_period = error_period}), 0.15F,
      true);
  const auto count = [&](const Step& step) {
    for (const Row& row : step.rows) run.chained_rows += row.draft_distribution >= 0 ? 1 : 0;
  };
  Harness harness({.before_step = count}, {.drafters = {&drafter}, .verify_cost = kDense});
  harness.run({.prompt = run_of(0, 600), .sampling = sampling, .max_tokens = 1000});
  run.stats = harness.scheduler.stats();
  return run;
}

TEST(DraftModel, MatchesForASeedAndChainsWithoutOne) {
  const DraftModelRun seeded = run_with_draft_model(20, {.seed = 1});
  EXPECT_EQ(seeded.chained_rows, 0);
  EXPECT_LT(seeded.stats.steps, 250);
  EXPECT_EQ(run_with_draft_model(20, {.temperature = 0}).chained_rows, 0);
  EXPECT_GT(run_with_draft_model(20, {}).chained_rows, 0);
}

TEST(DraftModel, RecurrentStateDraftsAsWellAsPages) {
  const auto steps = [](bool recurrent) {
    TestExecutorOptions device{.recurrent = recurrent, .state_chunk = recurrent ? 64 : 0};
    TestExecutorOptions small = device;
    small.error_period = 10;
    ModelDrafter drafter(std::make_unique<TestExecutor>(small), 0.15F, true);
    Harness harness(device, {.drafters = {&drafter}, .verify_cost = kDense});
    harness.run(greedy(run_of(0, 600), 1000));
    return harness.scheduler.stats().steps;
  };
  EXPECT_LT(steps(true), steps(false) + 10);
}

TEST(DraftModel, RecurrentStateServesTheNextTurn) {
  int tokens_read = 0;
  const TestExecutorOptions small{
      .recurrent = true,
      .state_chunk = 64,
      .error_period = 10,
      .before_step = [&](const Step& step) { tokens_read += std::ssize(step.tokens); }};
  ModelDrafter drafter(std::make_unique<TestExecutor>(small), 0.15F, true);
  Harness harness({}, {.drafters = {&drafter}, .verify_cost = kDense});
  harness.run(greedy(run_of(0, 900), 20));
  EXPECT_GT(std::exchange(tokens_read, 0), 900);
  harness.run(greedy(run_of(0, 950), 20));
  EXPECT_LT(tokens_read, 200);
}

TEST(DraftModel, RestsWhileLookupDraftsAsWellForNothing) {
  int draft_steps = 0;
  const TestExecutorOptions small{.script = copy_prompt,
                                  .error_period = 1000,
                                  .before_step = [&](const Step&) { ++draft_steps; }};
  ModelDrafter model(std::make_unique<TestExecutor>(small), 0.15F, true);
  LookupDrafter lookup;
  Harness harness({.script = copy_prompt}, {.drafters = {&lookup, &model}, .verify_cost = kDense});
  harness.run(greedy(run_of(0, 200), 600));
  EXPECT_GT(harness.scheduler.stats().accepted_tokens, 500);
  EXPECT_GT(draft_steps, 0);
  EXPECT_LT(draft_steps, 20);
}

TEST(DraftModel, OneThatIsAlwaysWrongIsOnlyTriedNowAndThen) {
  const SchedulerStats stats = run_with_draft_model(1, {.temperature = 0}).stats;
  EXPECT_EQ(stats.accepted_tokens, 0);
  EXPECT_GT(stats.drafted_tokens, 30);
  EXPECT_LT(stats.drafted_tokens, 120);
}

}  // namespace
}  // namespace treadle::test
