// Seeded random traffic on random small devices. Whatever happens, each reply is what the hash
// model gives for that request alone, and every page and slot comes back.

#include <algorithm>
#include <random>

#include "engine/model_drafter.h"
#include "schedule/harness.h"
#include "schedule/lookup_drafter.h"
#include "support/rotating_mask.h"

namespace treadle::test {
namespace {

constexpr int kVocabulary = 40;

Logprobs expected_logprobs(std::span<const TokenId> context, TokenId token, int top_count) {
  Logprobs entry{hash_model_logprob(context, token)};
  for (int rank = 0; rank < top_count; ++rank) {
    entry.top.push_back({(token + rank) % kVocabulary, entry.logprob - static_cast<float>(rank)});
  }
  return entry;
}

Reply expected_reply(Request request, uint64_t fallback_seed, int context) {
  SamplingParams& params = request.sampling;
  params.seed = params.seed.value_or(fallback_seed);
  const int top_count = params.logprobs.value_or(0);
  std::vector<TokenId> tokens = request.prompt;
  Reply reply;
  for (size_t p = 1; request.prompt_logprobs && p < tokens.size(); ++p) {
    reply.prompt_logprobs.push_back(
        expected_logprobs(std::span(tokens).first(p), tokens[p], top_count));
  }
  reply.finish = FinishReason::length;
  for (int left = request.max_tokens.value_or(context - std::ssize(tokens)); left > 0; --left) {
    std::vector<uint32_t> words(request.mask ? 2 : 0);
    if (request.mask) request.mask->allow(reply.tokens, {}, words);
    const TokenId token = hash_model_token(tokens, params, kVocabulary, words);
    if (params.logprobs) reply.logprobs.push_back(expected_logprobs(tokens, token, top_count));
    reply.tokens.push_back(token);
    tokens.push_back(token);
    if (std::ranges::count(params.stop_tokens, token) > 0) {
      reply.finish = FinishReason::stop;
      break;
    }
  }
  return reply;
}

class Trial {
 public:
  Trial(uint64_t seed, bool recurrent) : random_(seed), recurrent_(recurrent) {}

  SchedulerStats run() {
    const TestExecutorOptions device = random_device();
    LookupDrafter lookup;
    ModelDrafter model(random_draft_model(), 0.05F, !one_in(4));
    std::vector<Drafter*> drafters;
    if (one_in(2)) drafters.push_back(&lookup);
    if (one_in(2)) drafters.push_back(&model);
    Harness harness(device, {.prefix_caching = !one_in(5),
                             .reserve_tokens = one_in(4) ? between(0, 30) : 0,
                             .drafters = drafters,
                             .verify_cost = one_in(2) ? 0.01F : 0.2F});
    context_ = context_limit(harness.executor.layout());

    const int max_tenant = between(0, 2);
    if (one_in(3)) harness.defers_mask = [this] { return one_in(4); };

    std::vector<Reply> expected;
    while (expected.size() < 40) {
      for (int burst = one_in(8) ? between(1, 6) : 0; burst > 0; --burst) {
        Request request = random_request();
        RequestGroup group = *make_group(request);
        group.tenant = between(0, max_tenant);
        // Equal prompts with one seed have equal replies.
        if (request.sampling.seed && one_in(3)) group.prompts.resize(between(2, 6), request.prompt);
        expected.resize(expected.size() + group.prompts.size(),
                        expected_reply(request, expected.size(), context_));
        histories_.push_back(join(request.prompt, expected.back().tokens));
        harness.add_group(std::move(group));
      }
      if (one_in(10)) harness.scheduler.cancel(RequestId(expected.size() - between(0, 8)));
      harness.step(one_in(6) ? 1 : 2);
      check_holdings(harness);
    }
    harness.drain();
    for (const auto& [id, reply] : harness.replies) check_reply(reply, expected[index_of(id)]);

    // No page has leaked or been counted twice: one request can still have them all.
    const Request largest = greedy(std::vector<TokenId>(context_ - 1, 7), 1);
    EXPECT_EQ(harness.run(largest).tokens, expected_reply(largest, 0, context_).tokens);
    return harness.scheduler.stats();
  }

 private:
  int between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }
  bool one_in(int count) { return between(1, count) == 1; }

  TestExecutorOptions random_device() {
    const int page_size = std::array{1, 2, 4, 7, 16}[between(0, 4)];
    TestExecutorOptions device{
        .vocabulary = kVocabulary,
        .max_model_len = between(40, 160),
        .page_size = page_size,
        .page_count = (one_in(2) ? between(32, 160) : between(160, 900)) / page_size,
        .max_sequences = between(1, 8),
        .snapshot_slots = between(0, 8),
        .max_step_tokens = one_in(4) ? between(1, 8) : between(8, 100),
        .max_step_outputs = between(8, 32),
        .window = one_in(3) ? 0 : between(1, 24)};
    if (recurrent_ && !one_in(8)) {
      device.recurrent = true;
      device.state_chunk = between(0, 2) * page_size;
      device.max_step_tokens = std::max(device.max_step_tokens, device.state_chunk);
    }
    return device;
  }

  std::unique_ptr<Executor> random_draft_model() {
    TestExecutorOptions device = random_device();
    device.error_period = between(2, 10);
    return std::make_unique<TestExecutor>(device);
  }

  /// Most begin with part of a recent request's history.
  Request random_request() {
    Request request;
    auto& prompt = request.prompt;
    if (!histories_.empty() && !one_in(4)) {
      prompt = histories_.rbegin()[between(0, std::min<int>(std::ssize(histories_) - 1, 5))];
      if (one_in(2)) prompt.resize(between(1, std::ssize(prompt)));
    }
    for (int i = between(prompt.empty() ? 1 : 0, one_in(3) ? 50 : 4); i > 0; --i) {
      prompt.push_back(between(0, kVocabulary - 1));
    }
    if (std::ssize(prompt) >= context_) prompt.resize(between(1, context_ - 1));

    if (!one_in(8)) request.max_tokens = between(0, std::min<int>(context_ - prompt.size(), 50));
    request.sampling.temperature = one_in(2) ? 0 : 1;
    if (one_in(2)) request.sampling.seed = between(0, 1);
    if (one_in(4)) request.sampling.presence_penalty = 1;
    if (one_in(3)) request.sampling.stop_tokens = {between(20, 39), between(0, 19)};
    if (!one_in(4)) request.sampling.logprobs = between(0, 2);
    request.prompt_logprobs = one_in(6);
    if (one_in(6)) request.cache_partition = "other";
    if (one_in(5)) request.mask = std::make_shared<RotatingMask>();
    return request;
  }

  static void check_holdings(const Harness& harness) {
    const Cache& cache = harness.scheduler.cache();
    const int running = harness.scheduler.stats().running;
    EXPECT_GE(cache.available_pages(), 0);
    EXPECT_EQ(cache.held_pages() == 0, running == 0);
    // Each has a slot, and perhaps its last snapshot and one in the step in flight.
    EXPECT_GE(cache.held_slots(), running);
    EXPECT_LE(cache.held_slots(), running * (2 + harness.scheduler.steps_in_flight()));
  }

  static void check_reply(const Reply& reply, Reply expected) {
    if (reply.finish == FinishReason::cancelled) {
      expected.finish = reply.finish;
      expected.tokens.resize(std::min(expected.tokens.size(), reply.tokens.size()));
      expected.logprobs.resize(std::min(expected.logprobs.size(), reply.tokens.size()));
      if (reply.tokens.empty()) expected.prompt_logprobs.clear();
    }
    EXPECT_EQ(reply.finish, expected.finish);
    EXPECT_EQ(reply.tokens, expected.tokens);
    EXPECT_TRUE(reply.logprobs == expected.logprobs);
    EXPECT_TRUE(reply.prompt_logprobs == expected.prompt_logprobs);
  }

  std::mt19937_64 random_;
  bool recurrent_;
  int context_ = 0;
  std::vector<std::vector<TokenId>> histories_;
};

/// The parameter is whether most devices are recurrent.
class Property : public testing::TestWithParam<bool> {};

TEST_P(Property, RandomTrafficChangesNoOutputAndLosesNoPage) {
  SchedulerStats total;
  for (uint64_t seed = 0; seed < 1000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    EXPECT_NO_THROW({
      const SchedulerStats stats = Trial(seed, GetParam()).run();
      total.preemptions += stats.preemptions;
      total.cached_tokens += stats.cached_tokens;
      total.drafted_tokens += stats.drafted_tokens;
      total.accepted_tokens += stats.accepted_tokens;
    });
  }
  // The trials did reach what they are for.
  EXPECT_GT(total.preemptions, 1000);
  EXPECT_GT(total.cached_tokens, 50'000);
  EXPECT_GT(total.accepted_tokens, 10'000);
  EXPECT_GT(total.drafted_tokens - total.accepted_tokens, 10'000);
}

INSTANTIATE_TEST_SUITE_P(Recurrent, Property, testing::Bool());

}  // namespace
}  // namespace treadle::test
