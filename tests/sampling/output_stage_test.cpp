#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "sampling/stage.h"

namespace treadle {
namespace {

using testing::ElementsAre;

constexpr int kVocabulary = 1301;
constexpr int kTokenCount = 1001;
constexpr int kMaskWords = ceil_div(kVocabulary, 32);

SamplingParams params_of(const Filters& filters, uint64_t seed) {
  return {filters.temperature, filters.top_k, filters.top_p, filters.min_p, seed};
}

/// Admits each of `params` to the slot of its index, and gives that a copy of `row`.
Step step_of(const std::vector<SamplingParams>& params, Row row,
             const std::vector<TokenId>& tokens) {
  Step step{.tokens = repeated(tokens, params.size())};
  for (int i = 0; i < std::ssize(params); ++i) {
    row.slot = SlotId{i};
    step.admissions.push_back({row.slot, &params[i]});
    step.rows.push_back(row);
  }
  return step;
}

/// A sequence whose text is worked out one token at a time, with plain loops for the processors
/// and the public call for the draw.
struct Sequence {
  SamplingParams params;
  bool has_masks = false;
  int prompt_length = 0;
  std::vector<TokenId> text;

  /// A few tokens keep coming up, so that penalties matter. The best of all may not be drawn.
  std::vector<float> logits(int position) const {
    std::vector<float> logits = make_logits(Shape::normal, kVocabulary, *params.seed + position);
    for (int i = 0; i < 6; ++i) logits[i * 200] = 11 - 0.2F * ((i + position) % 6);
    logits[kTokenCount] = 13;
    return logits;
  }
  static bool allows(int position, TokenId token) { return (token / 3 + position) % 4 != 0; }

  void extend(Device device) {
    const int position = text.size();
    std::vector<float> scores = logits(position);
    scores.resize(kTokenCount);
    for (const auto& [token, bias] : params.logit_bias) scores[token] += bias;
    for (TokenId token = 0; token < kTokenCount; ++token) {
      float& score = scores[token];
      if (std::ranges::count(text, token) > 0) {
        score = score > 0 ? score / params.repetition_penalty : score * params.repetition_penalty;
      }
      if (const int count = std::count(text.begin() + prompt_length, text.end(), token)) {
        score = score - params.frequency_penalty * count - params.presence_penalty;
      }
      const bool early = position - prompt_length < params.min_tokens;
      if (early && std::ranges::count(params.stop_tokens, token) > 0) score = kMasked;
      if (has_masks && !allows(position, token)) score = kMasked;
    }
    const Buffer row(device, scores);
    const Buffer<float> floats(device, {params.temperature, params.min_p, params.top_p});
    const Buffer<int32_t> integers(device, {params.top_k, 0});
    Sampler(device, 1, kTokenCount)
        .sample({.logits = row.span(),
                 .temperature = floats.span().subspan(0, 1),
                 .min_p = floats.span().subspan(1, 1),
                 .top_k = integers.span().first(1),
                 .top_p = floats.span().subspan(2, 1),
                 .seeding = {*params.seed, static_cast<uint64_t>(position)},
                 .ids = integers.span().last(1)});
    text.push_back(integers.read()[1]);
  }
};

/// Checks one output's log-probabilities against the model's own `logits`.
void expect_logprobs(const Outcome& outcome, int output, const std::vector<float>& logits, int top,
                     int token_count) {
  const Reference reference(logits);
  const std::vector<double> exact = reference.distribution();
  EXPECT_NEAR(outcome.logprobs[output], std::log(exact[outcome.tokens[output]]), 2e-5);
  std::vector<TokenId> order = reference.order();
  std::erase_if(order, [&](TokenId token) { return token >= token_count; });
  for (int i = 0; i < top; ++i) {
    const TokenLogprob entry = outcome.top[output * kMaxTopLogprobs + i];
    EXPECT_EQ(entry.token, order[i]);
    EXPECT_NEAR(entry.logprob, std::log(exact[order[i]]), 2e-5);
  }
}

class Outputs : public DeviceTest {
 protected:
  /// Generates with drafts that are often right, two steps in flight, and a move to another slot.
  static void expect_plain_text(std::vector<Sequence> sequences) {
    constexpr int kSteps = 12;
    const int count = sequences.size();
    Stage stage(device(), kVocabulary, kTokenCount, count * (kMaxDrafts + 1));
    std::mt19937 random(count);
    for (int i = 0; i < count; ++i) {
      sequences[i].params.seed = 1000 * i;
      sequences[i].text = {200, 7, 200, 400, 1200};
      sequences[i].prompt_length = 5;
    }

    // At [step][row], the length of the text after that step; the prompts come first.
    std::vector<std::vector<int>> lengths{std::vector(count, 5)};
    const auto slot_of = [&](int step, int i) { return step < kSteps / 2 ? i : (i + 1) % count; };
    const auto check = [&](int step, const Outcome& outcome) {
      for (int i = 0; i < count; ++i) {
        SCOPED_TRACE(testing::Message() << "step " << step << ", sequence " << i);
        const Sequence& sequence = sequences[i];
        const int begin = lengths[step][i];
        const int end = lengths[step + 1][i];
        ASSERT_THAT(outcome.tokens_of(i),
                    testing::ElementsAreArray(&sequence.text[begin], end - begin));
        EXPECT_FALSE(outcome.rows[i].failed);
        EXPECT_EQ(outcome.cursors[slot_of(step, i)].position, end - 1);
        EXPECT_EQ(outcome.cursors[slot_of(step, i)].token, sequence.text[end - 1]);
        for (int at = begin; sequence.params.logprobs && at < end; ++at) {
          expect_logprobs(outcome, outcome.rows[i].first_output + at - begin, sequence.logits(at),
                          *sequence.params.logprobs, kTokenCount);
        }
      }
    };

    for (int index = 0; index < kSteps; ++index) {
      Step step;
      std::vector<float> logits;
      std::vector<uint32_t> masks;
      lengths.emplace_back();
      for (int i = 0; i < count; ++i) {
        Sequence& sequence = sequences[i];
        const int length = lengths[index][i];
        const int drafts = random() % 3 == 0 ? 0 : random() % (kMaxDrafts + 1);
        const int right = std::min<int>(drafts, random() % (kMaxDrafts + 1));
        while (std::ssize(sequence.text) <= length + drafts) sequence.extend(device());
        const SlotId slot{slot_of(index, i)};
        const bool admitted = index % (kSteps / 2) == 0;
        if (admitted) {
          step.admissions.push_back(
              {slot, &sequence.params, std::span(sequence.text).first(length), 5});
        }
        step.rows.push_back({.slot = slot,
                             .start = length - 1 + (admitted ? 0 : kMaxDrafts),
                             .count = 1 + drafts,
                             .continues = !admitted,
                             .samples = true,
                             .drafts = drafts,
                             .mask = sequence.has_masks ? int(masks.size() / kMaskWords) : -1});
        step.tokens.push_back(admitted ? sequence.text[length - 1] : 0);
        for (int at = length; at <= length + drafts; ++at) {
          if (at < length + drafts)
            step.tokens.push_back(sequence.text[at] + (at - length == right));
          std::ranges::copy(sequence.logits(at), std::back_inserter(logits));
          for (TokenId token = 0; sequence.has_masks && token < 32 * kMaskWords; ++token) {
            if (token % 32 == 0) masks.push_back(0);
            masks.back() |= uint32_t{Sequence::allows(at, token)} << token % 32;
          }
        }
        lengths.back().push_back(length + right + 1);
      }
      step.masks = masks;
      stage.submit(step, logits);
      if (index > 0) check(index - 1, stage.wait());
    }
    check(kSteps - 1, stage.wait());
  }
};

TEST_P(Outputs, FiltersAndDraftsGiveThePlainText) {
  expect_plain_text({{}, {{.temperature = 0}}, {{.top_k = 4}}, {{.min_p = 0.5F}}});
  expect_plain_text({{}, {{.temperature = 2, .top_p = 0.8F}}, {{.temperature = 3, .top_k = 300}}});
}

TEST_P(Outputs, ProcessorsAndDraftsGiveThePlainText) {
  expect_plain_text({
      {{.logprobs = 0}},
      {{.temperature = 0, .presence_penalty = 1.5F}},
      {{.temperature = 0, .frequency_penalty = 0.3F, .logprobs = 3}},
      {{.temperature = 0.5F, .repetition_penalty = 1.3F}},
      {{.logit_bias = {{999, 12}, {0, -100}, {31, 9}, {600, 0.5F}, {1000, -1}}}},
      {{.logit_bias = {{800, 50}}, .stop_tokens = {800, 0}, .min_tokens = 9}},
      {{.top_k = 3}, true},
      {{.temperature = 2,
        .top_p = 0.7F,
        .presence_penalty = -0.5F,
        .frequency_penalty = 0.7F,
        .repetition_penalty = 0.9F,
        .logit_bias = {{200, 1}},
        .stop_tokens = {400},
        .min_tokens = 20,
        .logprobs = kMaxTopLogprobs},
       true},
  });
}

TEST_P(Outputs, ScoresEachTokensSuccessor) {
  Stage stage(device(), kVocabulary, kTokenCount, 8);
  const SamplingParams greedy{
      .temperature = 0, .seed = 0, .logit_bias = {{77, 100}}, .logprobs = 2};
  const Step step{.admissions = {{SlotId{2}, &greedy}},
                  .rows = {{.slot = SlotId{0}, .count = 2, .scores = true, .successor = 1300},
                           {.slot = SlotId{1}, .count = 1},
                           {.slot = SlotId{2}, .count = 3, .samples = true, .scores = true}},
                  .tokens = {1, 2, 3, 4, 5, 6}};
  const std::vector<float> logits = make_logits(Shape::normal, 5 * kVocabulary, 1);
  const Outcome outcome = stage.run(step, logits);
  EXPECT_THAT(outcome.tokens_of(0), ElementsAre(2, 1300));
  EXPECT_THAT(outcome.tokens_of(1), ElementsAre());
  EXPECT_THAT(outcome.tokens_of(2), ElementsAre(5, 6, 77));
  EXPECT_EQ(outcome.cursors[0].position, 2);
  EXPECT_EQ(outcome.cursors[2].position, 3);
  for (int output = 0; output < 5; ++output) {
    const auto row = logits.begin() + output * kVocabulary;
    expect_logprobs(outcome, output, {row, row + kVocabulary}, output < 2 ? 0 : 2, kTokenCount);
  }
  EXPECT_THAT(stage.run({}, {}).rows, ElementsAre());
}

TEST_P(Outputs, LogprobsBreakTiesByIdAndHaveTheSameBitsInAnyBatch) {
  constexpr int kLarge = 151936;
  constexpr int kDrawn = 151669;
  Stage stage(device(), kLarge, kDrawn, 3);
  const std::vector<SamplingParams> one = {{.seed = 1, .logprobs = kMaxTopLogprobs}};
  const std::vector<SamplingParams> three = {{.top_p = 0.5F, .seed = 2}, {.seed = 3}, one[0]};
  for (const Shape shape : {Shape::normal, Shape::ties, Shape::flat, Shape::rising}) {
    const std::vector<float> logits = make_logits(shape, kLarge, 2);
    const Row row{.count = 1, .samples = true};
    const Outcome alone = stage.run(step_of(one, row, {0}), logits);
    expect_logprobs(alone, 0, logits, kMaxTopLogprobs, kDrawn);
    const Outcome among = stage.run(step_of(three, row, {0}), repeated(logits, 3));
    EXPECT_EQ(among.logprobs[2], alone.logprobs[0]);
    EXPECT_TRUE(std::ranges::equal(std::span(among.top).last(kMaxTopLogprobs), alone.top));
  }
}

TEST_P(Outputs, LogprobsAreTheModelsWhateverTheDraw) {
  constexpr int kSize = 12300;
  constexpr int kDrawn = 8200;
  const std::vector<SamplingParams> params = {{.seed = 1, .logprobs = 5},
                                              {.temperature = 0, .seed = 2, .logprobs = 5},
                                              {.temperature = 0.5F, .seed = 3, .logprobs = 5},
                                              {.seed = 4, .logit_bias = {{9, 30}}, .logprobs = 5}};
  Stage stage(device(), kSize, kDrawn, params.size());
  for (const uint64_t seed : {1, 2}) {
    const std::vector<float> logits = make_logits(Shape::normal, kSize, seed);
    const Outcome outcome = stage.run(step_of(params, {.count = 1, .samples = true}, {0}),
                                      repeated(logits, params.size()));
    EXPECT_EQ(outcome.tokens.back(), 9);
    for (int output = 0; output < std::ssize(params); ++output) {
      expect_logprobs(outcome, output, logits, 5, kDrawn);
    }
  }
}

TEST_P(Outputs, FailsOnlyTheRowsThatAreBroken) {
  Stage stage(device(), 40, 40, 12);
  const std::vector params(5, SamplingParams{.temperature = 0, .seed = 0});
  Step step = step_of(params, {.count = 2, .samples = true, .drafts = 1}, {0, 39});
  step.tokens[5] = 3;  // Rejected, so the NaN behind it is never needed.
  step.rows[3].mask = 0;
  step.rows[4] = {.slot = SlotId{4}, .count = 2, .scores = true};
  const std::vector<uint32_t> masks(4);
  step.masks = masks;
  std::vector<float> logits = repeated(make_logits(Shape::rising, 40, 0), 10);
  for (const int output : {0, 3, 5, 9}) logits[output * 40 + 7] = kNan;
  const Outcome outcome = stage.run(step, logits);
  std::vector<bool> failed;
  failed.reserve(outcome.rows.size());
  for (const RowResult& row : outcome.rows) failed.push_back(row.failed);
  EXPECT_THAT(failed, ElementsAre(true, true, false, true, true));
  EXPECT_THAT(outcome.tokens_of(2), ElementsAre(39));
  EXPECT_THAT(outcome.tokens, testing::Each(testing::AllOf(testing::Ge(0), testing::Lt(40))));
  for (const Cursor& cursor : outcome.cursors) EXPECT_GE(cursor.token, 0);
}

TEST_P(Outputs, KeepsExactlyTheDistributionDrawnFrom) {
  constexpr int kSize = 40003;
  constexpr int kDrawn = 39500;
  const std::vector<Filters> filters = {
      {.temperature = 0.7F}, {.temperature = 0},
      {.top_k = 50},         {.top_k = 200},
      {.top_k = 9000},       {.top_k = 50000},
      {.top_p = 0.3137F},    {.top_p = 0.8713F},
      {.min_p = 0.01F},      {.top_k = 2000, .top_p = 0.9137F, .min_p = 1e-4F}};
  std::vector<SamplingParams> params;
  params.reserve(filters.size());
  for (const Filters& one : filters) params.push_back(params_of(one, 5));
  Stage stage(device(), kSize, kDrawn, filters.size());
  for (const Shape shape : {Shape::normal, Shape::peaked, Shape::ties, Shape::flat}) {
    const std::vector<float> logits = make_logits(shape, kSize, 3);
    Step step = step_of(params, {.count = 1, .samples = true}, {0});
    const Outcome plain = stage.run(step, repeated(logits, filters.size()));
    for (Row& row : step.rows) row.keep_distribution = index_of(row.slot);
    EXPECT_EQ(stage.run(step, {}).tokens, plain.tokens);

    const Reference reference(std::span{logits}.first(kDrawn));
    for (size_t i = 0; i < filters.size(); ++i) {
      std::vector<double> exact = reference.distribution(filters[i]);
      exact.resize(kSize);
      const std::vector<float> kept = download(device(), stage.distributions() + i * kSize, kSize);
      for (int id = 0; id < kSize; ++id) {
        ASSERT_NEAR(kept[id], exact[id], 2e-5 * exact[id] + 1e-30)
            << filters[i].name() << "; shape " << static_cast<int>(shape) << ", token " << id;
      }
    }
  }
}

TEST_P(Outputs, ChainSamplingFromADraftStageKeepsTheTargetsDistribution) {
  constexpr int kRows = 100;
  std::vector<std::vector<float>> targets;
  std::vector<float> all_targets;
  for (int i = 0; i < 3; ++i) {
    targets.push_back(make_logits(Shape::normal, kVocabulary, i));
    std::ranges::copy(targets[i], std::back_inserter(all_targets));
  }
  Stage drafter(device(), kVocabulary, kTokenCount, 2 * kRows);
  Stage verifier(device(), kVocabulary, kTokenCount, 3 * kRows);
  std::vector<float> draft_logits = make_logits(Shape::ties, 2 * kVocabulary, 9);
  for (size_t i = 0; i < draft_logits.size(); ++i) draft_logits[i] += 0.7F * all_targets[i];

  for (const Filters& filters : {Filters{}, {.temperature = 1.5F, .top_k = 30, .top_p = 0.8F}}) {
    std::vector<TokenId> drawn[3];
    for (int round = 0; round < 40; ++round) {
      // Slots 2r and 2r + 1 of the drafter play the two positions of the verifier's row r.
      std::vector<SamplingParams> seeded;
      std::vector<SamplingParams> twice;
      for (int row = 0; row < kRows; ++row) {
        seeded.push_back(params_of(filters, round * kRows + row));
        twice.insert(twice.end(), 2, seeded.back());
      }
      Step drafting = step_of(twice, {.count = 1, .samples = true}, {0});
      for (Row& row : drafting.rows) {
        row.keep_distribution = index_of(row.slot);
        row.start = index_of(row.slot) % 2;
      }
      const auto first_only = [&](const std::vector<float>& rows) {
        return repeated(rows, round == 0 ? kRows : 0);
      };
      const Outcome drafts = drafter.run(drafting, first_only(draft_logits));

      Step step = step_of(seeded, {.count = 3, .samples = true, .drafts = 2}, {0, 0, 0});
      step.draft_distributions = drafter.distributions();
      for (int row = 0; row < kRows; ++row) {
        step.rows[row].draft_distribution = 2 * row;
        std::copy_n(&drafts.tokens[2 * row], 2, &step.tokens[3 * row + 1]);
      }
      const Outcome outcome = verifier.run(step, first_only(all_targets));
      for (int row = 0; row < kRows; ++row) {
        const std::vector<TokenId> tokens = outcome.tokens_of(row);
        ASSERT_EQ(outcome.cursors[row].position, tokens.size());
        for (size_t i = 0; i < tokens.size(); ++i) drawn[i].push_back(tokens[i]);
      }
    }
    EXPECT_GT(drawn[2].size(), drawn[0].size() / 10);
    EXPECT_LT(drawn[2].size(), drawn[0].size() * 9 / 10);
    for (int i = 0; i < 3; ++i) {
      EXPECT_TRUE(Reference(std::span(targets[i]).first(kTokenCount)).fits(drawn[i], filters))
          << filters.name() << "; position " << i;
    }
  }
}

TREADLE_TEST_ON_DEVICES(Outputs);

#ifdef TREADLE_CUDA
class OutputsOnGpu : public DeviceTest {};

TEST_P(OutputsOnGpu, AStepLaunchesOnlyWhatItsRowsAskFor) {
  const Buffer<float> logits(device(), 64, 0);
  const Buffer<Cursor> cursors(device(), 1, {});
  const cuda::Stream stream = cuda::make_stream();
  cuda::OutputStage stage({}, {.vocabulary = 64, .slot_count = 1, .max_step_outputs = 1},
                          {logits.span().data(), 64, cursors.span().data()});
  const auto kernels_for = [&](const SamplingParams& params) {
    const uint32_t kernels =
        stage.prepare(step_of({params}, {.count = 1, .samples = true}, {0}), stream.get());
    stage.launch(1, stream.get());
    cuda::check(cudaStreamSynchronize(stream.get()));
    stage.collect();
    return kernels;
  };
  EXPECT_NE(kernels_for({.seed = 0, .presence_penalty = 1}), 0);
  EXPECT_NE(kernels_for({.seed = 0, .logprobs = 0}), 0);
  EXPECT_EQ(kernels_for({.top_k = 20, .seed = 0, .stop_tokens = {1}}), 0);
}

TREADLE_TEST_ON_GPU(OutputsOnGpu);
#endif

}  // namespace
}  // namespace treadle
