#include "treadle/session.h"

#include <gmock/gmock.h>

#include <functional>
#include <limits>
#include <numeric>

#include "backend/devices.h"
#include "families/model.h"
#include "support/test_executor.h"

namespace treadle {
namespace {

constexpr SlotId kFirst{0}, kSecond{1}, kSnapshot{2};

class Packed : public testing::Test {
 protected:
  Packed() {
    std::iota(text.begin(), text.end(), 0);
    session.begin(kFirst, {.temperature = 0}, {});
    session.begin(kSecond, {.temperature = 0}, {});
  }

  static std::vector<PageId> pages_from(int first) {
    std::vector<PageId> pages(8);
    for (PageId& page : pages) page = PageId{first++};
    return pages;
  }

  /// Runs `text` from the slot's position to `end`, and gives the prediction that follows.
  Prediction read(SlotId slot, int end, int write_from = 0) {
    const int start = session.position(slot);
    const PackedRow row{slot, pages[static_cast<int>(slot)], start, end - start, write_from, true};
    return step({row}, {&text[start], &text[end]}).at(0).predictions.at(0);
  }

  std::vector<RowOutput> step(const std::vector<PackedRow>& rows,
                              const std::vector<TokenId>& tokens) {
    return session.step({rows, tokens, /*wants_logits=*/true});
  }

  const Model model = make_random_model(R"({"model_type": "gpt_oss", "vocab_size": 201,
      "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2,
      "num_key_value_heads": 1, "num_local_experts": 6, "sliding_window": 10})");
  Session session{make_executor(
      Device::cpu, model.spec,
      {.max_model_len = 128, .max_sequences = 2, .max_step_tokens = 120, .threads = 1})};
  std::vector<TokenId> text = std::vector<TokenId>(128);
  std::vector<PageId> pages[2] = {pages_from(0), pages_from(8)};
};

TEST_F(Packed, ARefusedStepChangesNothing) {
  using Rows = std::vector<PackedRow>;
  using Tokens = std::vector<TokenId>;
  const std::vector<PageId> outside{PageId{session.layout().page_count}};
  const std::pair<const char*, std::function<void(Rows&, Tokens&)>> faults[] = {
      {"at least one row", [](Rows& rows, Tokens& tokens) { rows = {}, tokens = {}; }},
      {"at most 2 rows", [](Rows& rows, Tokens&) { rows.emplace_back(); }},
      {"two rows", [](Rows& rows, Tokens&) { rows[1].slot = kFirst; }},
      {"expected a slot", [](Rows& rows, Tokens&) { rows[1].slot = SlotId{-1}; }},
      {"no sequence has begun", [](Rows& rows, Tokens&) { rows[1].slot = kSnapshot; }},
      {"count: expected 1", [](Rows& rows, Tokens&) { rows[1].count = 0; }},
      {"count: expected 1 to 108",
       [](Rows& rows, Tokens&) { rows[0].count = std::numeric_limits<int>::max(); }},
      {"count 5 tokens, but 4", [](Rows&, Tokens& tokens) { tokens.pop_back(); }},
      {"at most 120 tokens", [](Rows&, Tokens& tokens) { tokens.resize(121); }},
      {"at position 20", [](Rows& rows, Tokens&) { rows[0].start = 19; }},
      {"need 2 pages", [](Rows& rows, Tokens&) { rows[0].pages = rows[0].pages.first(1); }},
      {"page: expected", [&](Rows& rows, Tokens&) { rows[1].pages = outside; }},
      {"names it twice", [](Rows& rows, Tokens&) { rows[1].pages = rows[0].pages; }},
      {"expected a token", [](Rows&, Tokens& tokens) { tokens[4] = 201; }},
      {"write_from", [](Rows& rows, Tokens&) { rows[1].write_from = -1; }},
      {"drafts", [](Rows& rows, Tokens&) { rows[0].drafts = 1; }},
      {"chunked: expected 0 to 0", [](Rows& rows, Tokens&) { rows[1].chunked = 1; }},
      {"successor", [](Rows& rows, Tokens&) { rows[0].successor = -1; }},
      {"at most 64 outputs",
       [](Rows& rows, Tokens& tokens) {
         rows[1].count = 65, rows[1].scores = true, tokens.resize(67);
       }},
  };
  read(kFirst, 20);
  for (const auto& [message, spoil] : faults) {
    Rows rows{{kFirst, pages[0], 20, 2}, {kSecond, pages[1], 0, 3}};
    Tokens tokens{9, 9, 9, 9, 9};
    spoil(rows, tokens);
    EXPECT_THAT([&] { step(rows, tokens); },
                testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(message)));
  }
  EXPECT_EQ(session.position(kFirst), 20);
  EXPECT_EQ(session.position(kSecond), 0);
  EXPECT_EQ(read(kFirst, 30).logits, read(kSecond, 30).logits);
}

TEST_F(Packed, BeginRefusesBadArguments) {
  read(kFirst, 5);
  EXPECT_THROW(session.begin(kFirst, {.temperature = -1}, {}), InvalidArgument);
  EXPECT_THROW(session.begin(kFirst, {}, std::vector{201}), InvalidArgument);
  EXPECT_THROW(session.begin(kFirst, {}, text, text), InvalidArgument);
  EXPECT_THROW(session.begin(SlotId{1000}, {}, {}), InvalidArgument);
  EXPECT_EQ(session.position(kFirst), 5);
}

TEST_F(Packed, EachRowHasItsOwnSamplingAndOutputs) {
  session.begin(kSecond, {.logit_bias = {{77, 100}}, .logprobs = 3}, {});
  const auto outputs = step(
      {{kFirst, pages[0], 0, 2, 0, true, 0, /*scores=*/true}, {kSecond, pages[1], 0, 2, 0, true}},
      {4, 5, 4, 5});
  ASSERT_EQ(outputs[0].predictions.size(), 2);
  ASSERT_EQ(outputs[1].predictions.size(), 1);
  const Prediction &greedy = outputs[0].predictions[1], &biased = outputs[1].predictions[0];
  EXPECT_EQ(outputs[0].predictions[0].token, 5);
  EXPECT_EQ(greedy.token, std::ranges::max_element(greedy.logits) - greedy.logits.begin());
  EXPECT_EQ(biased.token, 77);
  ASSERT_EQ(biased.top.size(), 3);
  EXPECT_EQ(biased.top[0], (TokenLogprob{greedy.token, greedy.logprob}));
}

TEST_F(Packed, LogitsAreOptional) {
  const PackedRow rows[] = {{kFirst, pages[0], 0, 1, 0, true}, {kSecond, pages[1], 0, 1}};
  const auto outputs = session.step({rows, std::vector{1, 2}});
  EXPECT_TRUE(outputs[0].predictions.at(0).logits.empty());
  EXPECT_TRUE(outputs[1].predictions.empty());
}

TEST_F(Packed, APrefixHitResumesFromASnapshot) {
  read(kFirst, 40);
  session.copy_rings(kFirst, kSnapshot);
  const Prediction cold = read(kFirst, 110);

  std::copy_n(pages[0].begin(), 2, pages[1].begin());
  EXPECT_THROW(session.set_position(kSecond, 32), InvalidArgument);
  session.copy_rings(kSnapshot, kSecond);
  session.set_position(kSecond, 32);
  EXPECT_EQ(read(kSecond, 110).logits, cold.logits);
}

TEST_F(Packed, SharedPagesAreNotWritten) {
  const Prediction expected = read(kFirst, 40);
  std::copy_n(pages[0].begin(), 2, pages[1].begin());
  step({{kSecond, pages[1], 0, 32, /*write_from=*/32}}, std::vector(32, 7));
  session.set_position(kFirst, 39);
  EXPECT_EQ(read(kFirst, 40).logits, expected.logits);
}

TEST_F(Packed, RollsBackAsFarAsTheRingsReach) {
  read(kFirst, 100);
  const int earliest = 100 - session.layout().ring_rewind;
  EXPECT_THROW(session.set_position(kFirst, earliest - 1), InvalidArgument);
  EXPECT_THROW(session.set_position(kFirst, 101), InvalidArgument);
  session.set_position(kFirst, earliest);
  text[earliest] = 200;
  EXPECT_EQ(read(kFirst, earliest + 2).logits, read(kSecond, earliest + 2).logits);
  EXPECT_THROW(session.set_position(kFirst, earliest - 1), InvalidArgument);
}

TEST_F(Packed, DraftsAreKeptUpToTheFirstWrongOne) {
  for (int end = 1; end <= 3; ++end) text[end] = read(kFirst, end).token;
  const std::vector<TokenId> guesses{text[0], text[1], (text[2] + 1) % 201, text[3]};
  const auto outputs = step({{kSecond, pages[1], 0, 4, 0, true, /*drafts=*/3}}, guesses);
  ASSERT_EQ(outputs[0].predictions.size(), 2);
  EXPECT_EQ(outputs[0].predictions[1].token, text[2]);
  EXPECT_EQ(session.position(kSecond), 2);
  EXPECT_EQ(read(kSecond, 9).logits, read(kFirst, 9).logits);
}

TEST(RecurrentSession, ResumesOnlyWhereItsStateCan) {
  Session session(std::make_unique<test::TestExecutor>(
      test::TestExecutorOptions{.recurrent = true, .state_chunk = 16}));
  const std::vector<PageId> pages{PageId{0}, PageId{1}, PageId{2}};
  std::vector<TokenId> text(20, 7);
  const auto run = [&](PackedRow row) {
    row.pages = pages;
    row.start = session.position(row.slot);
    return session.step({{&row, 1}, std::span(text).subspan(row.start, row.count)});
  };
  const auto refused = [](const char* why) {
    return testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(why));
  };
  session.begin(kFirst, {.temperature = 0}, text);
  EXPECT_THAT([&] { run({.count = 20, .chunked = 20}); }, refused("whole chunks of 16"));
  run({.count = 16, .chunked = 16});
  session.copy_rings(kFirst, kSnapshot);
  EXPECT_THAT([&] { session.set_position(kFirst, 15); }, refused("positions 16 to 16"));

  for (int i = 0; i < 2; ++i)
    text.push_back(test::hash_model_token(text, {.temperature = 0}, 1000));
  text.resize(48);
  run({.count = 6, .samples = true, .drafts = 2});
  EXPECT_EQ(session.position(kFirst), 22);
  EXPECT_THAT([&] { session.set_position(kFirst, 19); }, refused("positions 20 to 22"));
  session.set_position(kFirst, 21);
  run({.count = 1});

  session.begin(kSecond, {.temperature = 0}, std::span(text).first(20));
  EXPECT_THAT([&] { session.set_position(kSecond, 16); }, refused("recurrent state of slot 1"));
  session.copy_rings(kSnapshot, kSecond);
  session.set_position(kSecond, 16);
  EXPECT_NO_THROW(run({.slot = kSecond, .count = 4, .samples = true}));
}

}  // namespace
}  // namespace treadle
