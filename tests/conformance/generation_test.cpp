// Rows that sample, score, carry drafts, and continue from their cursors.

#include <algorithm>
#include <cmath>
#include <deque>

#include "base/integers.h"
#include "conformance/fixture.h"

namespace treadle::conformance {
namespace {

constexpr int kGenerated = 48;
constexpr int kSpare = 3 * (kMaxDrafts + 1);  // What drafts may add to that.

/// A prompt and what follows from it when each step draws one token, with the logits.
Baseline generate(Executor& executor, Driver& driver, const Tokens& prompt,
                  const SamplingParams& params) {
  Sequence& sequence = driver.open(prompt, kGenerated + kSpare);
  sequence.params = params;
  for (int i = 0; i < kGenerated + kSpare; ++i) {
    Step step{.wants_logits = true};
    driver.add_row(step, sequence, sequence.left()).samples = true;
    executor.submit(step);
    const StepResult result = executor.wait();
    const std::vector<float> logits = logits_at(result, 0, executor.layout().vocabulary);
    EXPECT_FALSE(result.rows[0].failed);
    if (params.temperature == 0) {
      EXPECT_EQ(result.tokens[0], std::ranges::max_element(logits) - logits.begin());
    }
    sequence.logits[sequence.position - 1] = logits;
    sequence.tokens.push_back(result.tokens[0]);
  }
  driver.close(sequence);
  return {sequence.tokens, sequence.logits};
}

/// Generates known texts again, with drafts that are right up to a random point.
class Speculator {
 public:
  struct Options {
    bool continues = false;
    bool wants_logits = false;
    int most_drafts = kMaxDrafts;
  };

  Speculator(Executor& executor, Driver& driver, Options options)
      : executor_(executor), driver_(driver), options_(options) {}

  void add(const Baseline& truth, const SamplingParams& params) {
    const int prompt = truth.logits.begin()->first + 1;
    Sequence& sequence = driver_.open(truth.first(prompt), kGenerated + kSpare);
    sequence.params = params;
    runs_.push_back({&sequence, &truth, prompt + kGenerated});
  }

  void run() {
    const size_t depth = options_.continues ? Executor::kStepsInFlight : 1;
    while (submit() && !testing::Test::HasFailure()) {
      if (in_flight_.size() == depth) check_oldest();
    }
    while (!in_flight_.empty()) check_oldest();
  }

 private:
  struct Run {
    Sequence* sequence;
    const Baseline* truth;
    int end;
    int last_rejected = 0;
  };
  struct Expectation {
    const Baseline* truth;
    int position, kept, drafts;
  };

  Expectation add_prompt(Step& step, const Run& run) {
    driver_.add_row(step, *run.sequence, run.sequence->left()).samples = true;
    return {run.truth, run.sequence->position - 1, 0, 0};
  }

  Expectation add_drafts(Step& step, Run& run) {
    const int vocabulary = executor_.layout().vocabulary;
    const int drafts = static_cast<int>(random_() % (options_.most_drafts + 1));
    const int kept = static_cast<int>(random_() % (drafts + 1));
    const int start = run.sequence->position;
    const size_t first = step.tokens.size();
    const auto truth = run.truth->tokens.begin() + start;
    step.tokens.insert(step.tokens.end(), truth, truth + 1 + drafts);
    const auto spoil = [&](TokenId& token) { token = (token + 1) % vocabulary; };
    if (kept < drafts) spoil(step.tokens[first + 1 + kept]);
    if (options_.continues) spoil(step.tokens[first]);

    // A host that has not seen the last result must suppose that all its drafts were kept.
    const int bound = start + (options_.continues ? run.last_rejected : 0);
    const size_t pages = ceil_div(bound + 1 + drafts, executor_.layout().page_size);
    step.rows.push_back({.slot = run.sequence->slot,
                         .start = bound,
                         .count = 1 + drafts,
                         .pages = std::span(run.sequence->pages).first(pages),
                         .continues = options_.continues,
                         .samples = true,
                         .drafts = drafts});
    run.sequence->position += 1 + kept;
    run.last_rejected = drafts - kept;
    return {run.truth, start, kept, drafts};
  }

  bool submit() {
    Step step{.wants_logits = options_.wants_logits};
    std::vector<Expectation> expected;
    for (Run& run : runs_) {
      if (run.sequence->position >= run.end) continue;
      expected.push_back(run.sequence->admitted ? add_drafts(step, run) : add_prompt(step, run));
      if (!step.admissions.empty()) break;  // One arrives in each step, after the others' rows.
    }
    if (expected.empty()) return false;
    executor_.submit(step);
    in_flight_.push_back(std::move(expected));
    return true;
  }

  void check_oldest() {
    const StepResult result = executor_.wait();
    const std::vector<Expectation> expected = std::move(in_flight_.front());
    in_flight_.pop_front();
    ASSERT_EQ(result.rows.size(), expected.size());
    for (size_t index = 0; index < expected.size(); ++index) {
      const auto [truth, position, kept, drafts] = expected[index];
      SCOPED_TRACE(testing::Message() << "row " << index << " at position " << position << ", with "
                                      << kept << " right of " << drafts << " drafts");
      const RowResult& row = result.rows[index];
      Logits logits;
      for (int i = 0; i <= kept && options_.wants_logits; ++i) {
        logits[position + i] =
            logits_at(result, row.first_output + i, executor_.layout().vocabulary);
      }
      ASSERT_TRUE(options_.wants_logits ? same_bits(logits, truth->logits)
                                        : testing::AssertionSuccess());
      const auto emitted = result.tokens.subspan(row.first_output, row.count);
      const auto next = truth->tokens.begin() + position + 1;
      ASSERT_EQ(Tokens(emitted.begin(), emitted.end()), Tokens(next, next + kept + 1));
    }
  }

  Executor& executor_;
  Driver& driver_;
  Options options_;
  std::mt19937 random_{5};
  std::vector<Run> runs_;
  std::deque<std::vector<Expectation>> in_flight_;
};

TEST_P(Conformance, DraftsAndCursorsChangeNoToken) {
  const SamplingParams params[] = {{.temperature = 0, .seed = 1}, {.seed = 2}, {.seed = 3}};
  const int prompts[] = {1, 30, 110};
  std::vector<Baseline> truths;
  for (int i = 0; i < 3; ++i) {
    truths.push_back(generate(executor(), driver(), text(i).first(prompts[i]), params[i]));
    const Logits prefilled = driver().run_alone(truths[i].tokens);
    ASSERT_TRUE(same_bits(truths[i].logits, prefilled));
  }

  for (const Speculator::Options options : {Speculator::Options{.wants_logits = true},
                                            {.continues = true, .wants_logits = true},
                                            {.continues = true},
                                            {.continues = true, .most_drafts = 0}}) {
    SCOPED_TRACE(testing::Message() << "continues " << options.continues << ", logits "
                                    << options.wants_logits << ", drafts " << options.most_drafts);
    Speculator speculator(executor(), driver(), options);
    for (int i = 0; i < 3; ++i) speculator.add(truths[i], params[i]);
    speculator.run();
    if (HasFailure()) return;
  }
}

double log_probability(const std::vector<float>& logits, TokenId token) {
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - logits[token]);
  return -std::log(total);
}

TEST_P(Conformance, RowsScoreTheirSuccessors) {
  const auto& [tokens, logits] = text(1);
  Sequence& sequence = driver().open(tokens);
  for (const bool samples : {false, true}) {
    Step step;
    driver().add_row(step, driver().open(noise(9)), 9);
    Row& row = driver().add_row(step, sequence, 37);
    row.scores = true;
    row.samples = samples;
    row.successor = tokens[sequence.position];
    executor().submit(step);
    const StepResult result = executor().wait();

    EXPECT_EQ(result.rows[0].count, 0);
    ASSERT_EQ(result.rows[1].count, row.count);
    for (int i = 0; i < row.count; ++i) {
      const std::vector<float>& expected = logits.at(row.start + i);
      const TokenId token = samples && i == row.count - 1
                                ? std::ranges::max_element(expected) - expected.begin()
                                : tokens[row.start + i + 1];
      const int output = result.rows[1].first_output + i;
      ASSERT_EQ(result.tokens[output], token) << "output " << i;
      ASSERT_NEAR(result.logprobs[output], log_probability(expected, token), 1e-4)
          << "output " << i;
    }
  }
}

TEST_P(Conformance, EmptyStepsChangeNothing) {
  Sequence& sequence = driver().open(text(2).tokens);
  driver().step({{&sequence, 20}});
  for (int i = 0; i < Executor::kStepsInFlight; ++i) executor().submit({});
  for (int i = 0; i < Executor::kStepsInFlight; ++i) EXPECT_TRUE(executor().wait().rows.empty());
  driver().step({{&sequence, 1}});
  EXPECT_TRUE(same_bits(sequence.logits, text(2).logits));
}

TEST_P(Conformance, CountersFollowTheWork) {
  const ExecutorCounters before = executor().counters();
  executor().begin_profile();
  driver().step({{&driver().open(noise(1)), 1}});
  const std::vector<KernelProfile> profile = executor().end_profile();
  const ExecutorCounters after = executor().counters();

  int blocks = 0, experts = 0;
  for (const Block& block : spec().blocks) {
    if (const auto* routed = std::get_if<ExpertsBlock>(&block)) {
      ++blocks;
      experts += routed->active;
    }
  }
  EXPECT_EQ(after.expert_blocks - before.expert_blocks, blocks);
  EXPECT_EQ(after.distinct_experts - before.distinct_experts, experts);
  EXPECT_GT(after.bytes_read - before.bytes_read, 2 * spec().vocabulary() * spec().width);
  EXPECT_FALSE(profile.empty());
  for (const KernelProfile& kernel : profile) EXPECT_GT(kernel.launches, 0) << kernel.name;
}

}  // namespace
}  // namespace treadle::conformance
