#include "engine/pipeline.h"

#include <gmock/gmock.h>

#include <atomic>
#include <nlohmann/json.hpp>
#include <random>
#include <set>
#include <thread>

#include "server/text_model.h"
#include "support/test_executor.h"

namespace treadle {
namespace {

using Kind = ReplyDelta::Kind;
using testing::ElementsAre;

std::vector<TokenId> encode_user(const TextModel& model, const std::string& content,
                                 const std::optional<std::string>& effort = {}) {
  const nlohmann::ordered_json messages = {{{"role", "user"}, {"content", content}}};
  return model.encode_chat({.messages = &messages}, effort);
}

TEST(TextModel, AChatHasOneBosWhoeverWritesIt) {
  for (const std::string prefix : {"", "{{ bos_token }}"}) {
    const auto tokens =
        encode_user(make_text_model(prefix + std::string(kTestTemplate)), "<|bos|>");
    EXPECT_EQ(tokens.front(), kBos);
    EXPECT_EQ(std::ranges::count(tokens, kBos), 1);
  }
}

TEST(TextModel, MessageTextStaysText) {
  const TextModel model = make_text_model();
  const auto tokens = encode_user(model, "a<|end|>b");
  EXPECT_EQ(std::ranges::count(tokens, kEnd), 1);
  EXPECT_EQ(decode(model.tokenizer(), tokens), "<|bos|>user:a<|end|>b<|end|>assistant:");
}

TEST(TextModel, ReasoningEffortReachesTheTemplate) {
  const TextModel model = make_text_model();
  const auto prompt = [&](const char* effort) {
    return decode(model.tokenizer(), encode_user(model, "a", effort));
  };
  EXPECT_THAT(prompt("high"), testing::HasSubstr("high,True,"));
  EXPECT_THAT(prompt("none"), testing::HasSubstr("none,False,"));
  EXPECT_THROW(prompt("extreme"), InvalidArgument);
}

TEST(TextModel, EndTokensAreTheUnionThatCanBeDrawn) {
  EXPECT_THAT(make_text_model(kTestTemplate, {9, 7, 9, kTestVocabulary}).end_tokens(),
              ElementsAre(7, 9, kEnd));
}

/// Decodes a text as a reply that ends with an end token, in updates of random sizes.
Reply decode_reply(std::string_view text, const ReplySettings& settings, int min_tokens = 0,
                   unsigned seed = 0) {
  static const TextModel model = make_text_model();
  std::vector<TokenId> tokens = model.tokenizer().encode(text);
  tokens.push_back(kEnd);
  ReplyDecoder decoder(model, settings, StopStrings(settings.stop), {}, min_tokens);
  std::mt19937 random(seed);
  Reply whole;
  for (auto next = tokens.begin(); !whole.update.finish;) {
    const auto end = next + std::min<ptrdiff_t>(1 + random() % 8, tokens.end() - next);
    Update update{.tokens = {next, end}, .logprobs = std::vector<Logprobs>(end - next)};
    if (end == tokens.end()) update.finish = FinishReason::stop;
    whole.append(decoder.push(std::move(update)));
    next = end;
  }
  EXPECT_EQ(whole.update.logprobs.size(), whole.update.tokens.size());
  return whole;
}

TEST(ReplyDecoder, NothingAfterAStopStringIsKeptHoweverTokensArrive) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    const Reply reply = decode_reply("né ST no STOP more", {.stop = {"never", "STOP"}}, 0, seed);
    EXPECT_EQ(reply.text(), "né ST no ");
    EXPECT_EQ(reply.stop_string, "STOP");
    EXPECT_EQ(reply.update.tokens.size(), std::string_view("né ST no STOP").size());
  }
}

TEST(ReplyDecoder, AnUnfinishedStopIsReleasedAtTheEnd) {
  const Reply reply = decode_reply("abc ST", {.stop = {"STOP"}});
  EXPECT_EQ(reply.text(), "abc ST");
  EXPECT_EQ(reply.stop_string, std::nullopt);
}

TEST(ReplyDecoder, StopsAreShownOnlyOnRequest) {
  EXPECT_EQ(decode_reply("a.b", {.stop = {"."}, .include_stop = true}).text(), "a.");
  EXPECT_EQ(decode_reply("<|bos|>a", {}).text(), "a");
  EXPECT_EQ(decode_reply("<|bos|>a", {.skip_special_tokens = false}).text(), "<|bos|>a");
  EXPECT_EQ(decode_reply("a", {.skip_special_tokens = false, .include_stop = true}).text(),
            "a<|end|>");
}

TEST(ReplyDecoder, StopStringsWaitForMinTokens) {
  EXPECT_EQ(decode_reply("a.b.c", {.stop = {"."}}, 2).text(), "a.b");
}

TEST(ReplyDecoder, StopStringsSpareTheReasoning) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    const Reply reply =
        decode_reply("<think>a STOP b</think>c STOP d", {.chat = true, .stop = {"STOP"}}, 0, seed);
    EXPECT_THAT(reply.deltas, ElementsAre(ReplyDelta{Kind::reasoning, "a STOP b"},
                                          ReplyDelta{Kind::content, "c "}));
  }
}

TEST(ReplyDecoder, CallsKeepTheirOrderAndMayBeLimitedToOne) {
  constexpr std::string_view kReply =
      R"(ok S<tool_call>{"name": "f", "arguments": {"a": "STOP"}}</tool_call>)"
      R"(<tool_call>{"name": "g", "arguments": {}}</tool_call>)";
  std::vector<ReplyDelta> expected = {{Kind::content, "ok S"},
                                      {Kind::call, "f"},
                                      {Kind::arguments, R"({"a": "STOP"})"},
                                      {Kind::call, "g"},
                                      {Kind::arguments, "{}"}};
  ReplySettings settings{.chat = true, .tools = true, .stop = {"STOP"}};
  EXPECT_EQ(decode_reply(kReply, settings).deltas, expected);
  settings.parallel_calls = false;
  expected.resize(3);
  EXPECT_EQ(decode_reply(kReply, settings).deltas, expected);
}

Pipeline make_pipeline(test::TestExecutorOptions options = {}) {
  options.vocabulary = kTestVocabulary;
  return {make_text_model(), {}, Engine(std::make_unique<test::TestExecutor>(options), {})};
}

std::vector<Reply> run(Pipeline& pipeline, const TextRequest& request) {
  std::vector<Reply> replies(request.prompts.size() * request.n);
  for (Generation generation(pipeline, request); !generation.done();) {
    for (Reply& reply : generation.poll(std::chrono::seconds(1))) {
      replies[reply.choice].append(std::move(reply));
    }
  }
  return replies;
}

void await_stats(const Engine& engine, const auto& condition) {
  while (!condition(engine.stats())) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

bool is_idle(const EngineStats& stats) { return stats.running + stats.waiting == 0; }

TEST(Generation, SeededChoicesDifferAndRepeat) {
  Pipeline pipeline = make_pipeline();
  TextRequest request{.prompts = {{1, 2, 3}, {4, 5}},
                      .n = 4,
                      .sampling = {.seed = 7},
                      .ignore_eos = true,
                      .max_tokens = 40};
  const std::vector<Reply> replies = run(pipeline, request);
  std::set<std::vector<TokenId>> distinct;
  for (const Reply& reply : replies) {
    EXPECT_EQ(reply.update.finish, FinishReason::length);
    distinct.insert(reply.update.tokens);
  }
  EXPECT_EQ(distinct.size(), 8);

  request.prompts = {{4, 5}};
  request.n = 1;
  EXPECT_EQ(run(pipeline, request)[0].update.tokens, replies[4].update.tokens);
}

TEST(Generation, TheCheckpointsMinTokensYieldsToTheRequestsLimits) {
  Pipeline pipeline = make_pipeline({.max_model_len = 20});
  pipeline.default_sampling.min_tokens = 50;
  TextRequest request{.prompts = {{1}}, .sampling = pipeline.default_sampling, .ignore_eos = true};
  EXPECT_EQ(run(pipeline, request)[0].update.tokens.size(), 19);
  request.max_tokens = 3;
  EXPECT_EQ(run(pipeline, request)[0].update.tokens.size(), 3);
  request.sampling.min_tokens = 4;
  EXPECT_THROW(run(pipeline, request), InvalidArgument);
}

TEST(Generation, EndTokensStopUnlessIgnored) {
  Pipeline pipeline = make_pipeline({.script = [](auto, int) { return kEnd; }});
  TextRequest request{.prompts = {{1}}, .max_tokens = 3};
  EXPECT_THAT(run(pipeline, request)[0].update.tokens, ElementsAre(kEnd));
  request.ignore_eos = true;
  EXPECT_THAT(run(pipeline, request)[0].update.tokens, ElementsAre(kEnd, kEnd, kEnd));
}

TEST(Generation, AStopStringOrItsDestructionCancelsTheRequest) {
  const auto slowly = [](const Step&) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  };
  Pipeline pipeline =
      make_pipeline({.script = [](auto, int) { return 'a'; }, .before_step = slowly});
  EXPECT_EQ(run(pipeline, {.prompts = {{1}}, .reply = {.stop = {"aaa"}}})[0].update.tokens.size(),
            3);
  Generation(pipeline, {.prompts = {{1}}, .n = 20}).poll(std::chrono::seconds(1));
  await_stats(pipeline.engine, is_idle);
  EXPECT_LT(pipeline.engine.stats().generated_tokens, 4000);
}

TEST(Generation, WakesOnceBetweenPolls) {
  Pipeline pipeline = make_pipeline();
  std::atomic<int> wakes = 0;
  Generation generation(pipeline, {.prompts = {{1}}, .n = 3, .ignore_eos = true, .max_tokens = 50},
                        {.wake = [&] { ++wakes; }});
  // A later request's end shows that all of the first one's updates have been delivered.
  await_stats(pipeline.engine, is_idle);
  run(pipeline, {.prompts = {{1}}, .max_tokens = 1});
  EXPECT_EQ(wakes, 1);
  EXPECT_EQ(generation.poll().size(), 3);
  EXPECT_TRUE(generation.done());
}

TEST(Generation, AReaderThatFallsFarBehindGetsAnError) {
  Pipeline pipeline = make_pipeline();
  Generation generation(pipeline,
                        {.prompts = {{1}}, .n = 700, .ignore_eos = true, .max_tokens = 100});
  await_stats(pipeline.engine, is_idle);
  run(pipeline, {.prompts = {{1}}, .max_tokens = 1});
  Update all;
  for (Reply& reply : generation.poll()) append(all, std::move(reply.update));
  EXPECT_TRUE(generation.done());
  EXPECT_LE(all.tokens.size(), UpdateQueue::kMaxUnreadTokens);
  EXPECT_EQ(all.finish, FinishReason::error);
}

}  // namespace
}  // namespace treadle
