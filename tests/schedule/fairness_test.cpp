#include <gmock/gmock.h>

#include "schedule/harness.h"
#include "support/rotating_mask.h"

namespace treadle::test {
namespace {

RequestGroup make_request(int tenant, std::vector<TokenId> prompt, int max_tokens, int n = 1) {
  return {.prompts = {std::move(prompt)},
          .n = n,
          .sampling = {.seed = 1},
          .max_tokens = max_tokens,
          .tenant = tenant};
}

void run_steps(Harness& harness, int step_count) {
  for (int i = 0; i < step_count; ++i) harness.step();
}

int count_steps_to_finish(Harness& harness, RequestGroup request) {
  const RequestId id = harness.add_group(std::move(request));
  int step_count = 0;
  for (; !harness.replies[id].finish; ++step_count) harness.step();
  return step_count;
}

/// The parameter is the tenant of the short request. The load belongs to tenant 0.
class ShortRequest : public testing::TestWithParam<int> {};

TEST_P(ShortRequest, DoesNotWaitForTheChoicesOfALargeOne) {
  Harness harness({});
  harness.add_group(make_request(0, {1, 2, 3}, 100, 1024));
  run_steps(harness, 5);
  EXPECT_LE(count_steps_to_finish(harness, make_request(GetParam(), {7}, 1)), 3);
  EXPECT_EQ(harness.scheduler.stats().preemptions, 1);
}

TEST_P(ShortRequest, GetsPagesFromALargeOne) {
  Harness harness({.page_count = 32}, {.reserve_tokens = 64});
  harness.add_group(make_request(0, {1, 2, 3}, 60, 100));
  run_steps(harness, 5);
  ASSERT_EQ(harness.scheduler.stats().running, 8);
  EXPECT_LE(count_steps_to_finish(harness, make_request(GetParam(), run_of(0, 100), 1)), 3);
}

TEST_P(ShortRequest, GetsASlotWhenDecodingFillsTheStep) {
  Harness harness({.max_step_tokens = 16, .max_step_outputs = 16});
  harness.add_group(make_request(0, {1}, 100, 64));
  run_steps(harness, 5);
  EXPECT_LE(count_steps_to_finish(harness, make_request(GetParam(), {7}, 1)), 3);
}

INSTANTIATE_TEST_SUITE_P(Tenants, ShortRequest, testing::Values(0, 1));

TEST(Fairness, PreemptionChangesNoReply) {
  const auto run_load = [](int interruption_count) {
    Harness harness({.window = 20});
    harness.add_group(make_request(0, run_of(0, 40), 50, 40));
    for (int i = 0; i < interruption_count; ++i) {
      run_steps(harness, 3);
      count_steps_to_finish(harness, make_request(1, {7}, 2, 3));
    }
    harness.drain();
    EXPECT_EQ(harness.scheduler.stats().preemptions > 0, interruption_count > 0);
    std::vector<std::vector<TokenId>> outputs(40);
    for (uint64_t id = 0; id < 40; ++id) outputs[id] = harness.replies[RequestId{id}].tokens;
    return outputs;
  };
  EXPECT_EQ(run_load(10), run_load(0));
}

TEST(Fairness, ATenantDoesNotWaitForAnotherTenantsRequests) {
  Harness harness({});
  for (int i = 0; i < 500; ++i) harness.add_group(make_request(0, {i}, 1000));
  run_steps(harness, 5);
  EXPECT_LE(count_steps_to_finish(harness, make_request(1, {7}, 1)), 3);
}

TEST(Fairness, ATenantDoesNotWaitForAnotherTenantsPrompt) {
  Harness harness({.max_step_tokens = 16});
  const RequestId large = harness.add_group(make_request(0, run_of(0, 900), 1, 64));
  run_steps(harness, 2);
  EXPECT_LE(count_steps_to_finish(harness, make_request(1, {7}, 1)), 3);

  // Nor do its short prompts starve the long one.
  for (int step = 0; step < 130; ++step) {
    harness.add_group(make_request(1, run_of(step, 16), 1));
    harness.step();
  }
  EXPECT_TRUE(harness.replies[large].finish);
}

TEST(Fairness, BusyTenantsGetEqualSharesWithoutThrashing) {
  Harness harness({});
  const RequestId first = harness.add_group(make_request(0, {1}, 2000, 100));
  run_steps(harness, 5);
  const RequestId second = harness.add_group(make_request(1, {2}, 2000, 100));
  run_steps(harness, 500);
  int64_t difference = 0;
  for (const auto& [id, reply] : harness.replies) {
    difference += (first <= id && id < second ? 1 : -1) * std::ssize(reply.tokens);
  }
  EXPECT_LE(std::abs(difference), 16 * 7);
  EXPECT_EQ(harness.scheduler.stats().preemptions, 8);
}

TEST(Fairness, ALongPromptDoesNotDisplaceSequencesThatNeedFewerPages) {
  Harness harness({.page_count = 64});
  harness.add_group(make_request(0, {1}, 15, 8));
  run_steps(harness, 2);
  harness.add_group(make_request(1, run_of(0, 990), 1));
  harness.drain();
  EXPECT_EQ(harness.scheduler.stats().preemptions, 0);
}

TEST(Fairness, ChoicesAreNotPreemptedForThePagesThatTheyShare) {
  Harness harness({.page_count = 100}, {.reserve_tokens = 32});
  harness.add_group(make_request(0, run_of(0, 800), 30, 12));
  run_steps(harness, 10);
  ASSERT_EQ(harness.scheduler.stats().running, 12);
  harness.add_group(make_request(0, run_of(100, 800), 1));
  harness.drain();
  EXPECT_EQ(harness.scheduler.stats().preemptions, 0);
}

TEST(Fairness, APromptThatWaitsForPagesNeitherBlocksOtherTenantsNorStarves) {
  for (const int tenant : {0, 2}) {
    Harness harness({.page_count = 100});
    harness.add_group(make_request(0, run_of(0, 700), 300));
    harness.add_group(make_request(1, {1}, 300));
    run_steps(harness, 10);
    const RequestId large = harness.add_group(make_request(tenant, run_of(1, 990), 1));
    run_steps(harness, 3);
    EXPECT_LE(count_steps_to_finish(harness, make_request(1, {7}, 1)), 3);
    for (int step = 0; step < 400; ++step) {
      if (step % 4 == 0) harness.add_group(make_request(1, run_of(step, 100), 30));
      harness.step();
    }
    EXPECT_TRUE(harness.replies[large].finish);
  }
}

TEST(Fairness, QueuedRequestsWithManyChoicesComputeTheirPromptsOnce) {
  Harness harness({.page_count = 100});
  for (int i = 0; i < 20; ++i) harness.add_group(make_request(0, run_of(i, 161), 3, 32));
  harness.drain();
  EXPECT_EQ(harness.tokens_run(), 20 * (160 + 32 * 3));
}

TEST(Fairness, ManyLargeRequestsTakeTurnsWithALaterOne) {
  Harness harness({});
  for (int i = 0; i < 8; ++i) {
    harness.add_group({.prompts = std::vector(128, std::vector{i}), .max_tokens = 10});
  }
  run_steps(harness, 5);
  // Each of the eight runs a quantum of four choices first. All of theirs would take 640 steps.
  EXPECT_LE(count_steps_to_finish(harness, make_request(0, {9}, 1)), 40);
}

TEST(Fairness, RequestsWithFewChoicesStayInOrder) {
  Harness harness({});
  for (int i = 0; i < 20; ++i) harness.add_group(make_request(0, {i}, 10, 4));
  while (harness.step()) {
    EXPECT_TRUE(std::ranges::is_sorted(harness.replies, std::greater(), [](const auto& entry) {
      return entry.second.tokens.size();
    }));
  }
  EXPECT_EQ(harness.scheduler.stats().preemptions, 0);
}

TEST(Choices, ShareTheirPromptLogprobs) {
  Harness harness({});
  harness.add_group(
      {.prompts = {run_of(0, 100)}, .n = 8, .max_tokens = 1, .prompt_logprobs = true});
  harness.drain();
  EXPECT_EQ(harness.replies[RequestId{0}].prompt_logprobs.size(), 99);
  EXPECT_THAT(harness.replies[RequestId{1}].prompt_logprobs, testing::IsEmpty());
  EXPECT_EQ(harness.tokens_run(), 100 + 7 * 4);
}

TEST(Choices, MakeTheirMasksOnlyWhenTheyRun) {
  Harness harness({});
  RequestGroup request = make_request(0, {1}, 100, 1000);
  int mask_count = 0;
  request.make_mask = [&](std::span<const TokenId>) {
    ++mask_count;
    return std::make_shared<RotatingMask>();
  };
  harness.add_group(request);
  run_steps(harness, 10);
  EXPECT_EQ(mask_count, 16);
}

}  // namespace
}  // namespace treadle::test
