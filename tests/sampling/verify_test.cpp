#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "sampling/device.h"
#include "sampling/reference.h"

namespace treadle {
namespace {

using testing::ElementsAre;

struct Verified {
  std::vector<TokenId> ids;
  std::vector<int32_t> emitted;
  std::vector<int32_t> accepted;
  std::vector<uint8_t> valid;
};

class Verify : public DeviceTest {
 protected:
  /// Goes through `draft_ids` one batch at a time, each with the same probabilities.
  static Verified verify(int vocabulary, int drafts, const std::vector<TokenId>& draft_ids,
                         const std::vector<float>& draft, const std::vector<float>& target) {
    const int batch = draft.size() / drafts / vocabulary;
    const int rows = draft_ids.size() / drafts;
    const Sampler sampler(device(), batch, vocabulary);
    const Buffer guesses(device(), draft_ids);
    const Buffer draft_rows(device(), draft);
    const Buffer target_rows(device(), target);
    const Buffer<TokenId> ids(device(), rows * (drafts + 1), -7);
    const Buffer<int32_t> emitted(device(), rows, 70);
    const Buffer<int32_t> accepted(device(), rows, 70);
    const Buffer<uint8_t> valid(device(), rows, 7);
    for (int row = 0; row < rows; row += batch) {
      sampler.verify({.drafts = drafts,
                      .draft_ids = guesses.span().subspan(row * drafts, batch * drafts),
                      .draft_probabilities = draft_rows.span(),
                      .target_probabilities = target_rows.span(),
                      .seeding = {.seed = static_cast<uint64_t>(row)},
                      .ids = ids.span().subspan(row * (drafts + 1), batch * (drafts + 1)),
                      .emitted = emitted.span().subspan(row, batch),
                      .accepted = accepted.span().subspan(row, batch),
                      .valid = valid.span().subspan(row, batch)});
    }
    return {ids.read(), emitted.read(), accepted.read(), valid.read()};
  }

  /// Two drafts from rows of one shape, against three targets of another.
  static void expect_target(Shape draft_shape, Shape target_shape, int vocabulary, int rows) {
    SCOPED_TRACE(testing::Message() << "shapes " << static_cast<int>(draft_shape) << " and "
                                    << static_cast<int>(target_shape) << " of " << vocabulary);
    const auto row_of = [&](Shape shape, int seed) {
      return Reference(make_logits(shape, vocabulary, seed)).probabilities();
    };
    std::mt19937_64 random(vocabulary);
    std::vector<float> drafts;
    std::vector<float> targets;
    std::vector<TokenId> guesses(2 * rows);
    double overlap = 0;
    for (int i = 0; i < 3; ++i) {
      const std::vector<float> target = row_of(target_shape, i);
      targets.insert(targets.end(), target.begin(), target.end());
      if (i == 2) break;
      std::vector<float> draft = row_of(draft_shape, 10 + i);
      for (int id = 0; id < vocabulary; ++id) {
        draft[id] = 0.4F * target[id] + 0.6F * draft[id];
        overlap += std::min(draft[id], target[id]);
      }
      drafts.insert(drafts.end(), draft.begin(), draft.end());
      std::discrete_distribution<TokenId> guess(draft.begin(), draft.end());
      for (int row = 0; row < rows; ++row) guesses[2 * row + i] = guess(random);
    }

    const int batch = vocabulary > 10000 ? 4 : 100;
    const Verified result =
        verify(vocabulary, 2, guesses, repeated(drafts, batch), repeated(targets, batch));
    std::vector<TokenId> drawn[3];
    double accepted = 0;
    for (int row = 0; row < rows; ++row) {
      const int emitted = result.emitted[row];
      ASSERT_TRUE(result.valid[row] == 1 && emitted <= result.accepted[row]);
      accepted += result.accepted[row];
      for (int i = 0; i < 3; ++i) {
        const TokenId id = result.ids[3 * row + i];
        if (i <= emitted) drawn[i].push_back(id);
        ASSERT_TRUE(i == emitted || id == (i < emitted ? guesses[2 * row + i] : -1));
      }
    }
    EXPECT_NEAR(accepted / rows, overlap, 5 * std::sqrt(0.5 / rows));  // Five standard errors.
    for (int i = 0; i < 3; ++i) {
      const auto target = std::span(targets).subspan(i * vocabulary, vocabulary);
      EXPECT_TRUE(Reference::of_probabilities(target).fits(drawn[i])) << "position " << i;
    }
    if (vocabulary > 2) {
      std::vector<TokenId> unverified(rows);
      for (int row = 0; row < rows; ++row) unverified[row] = guesses[2 * row];
      EXPECT_FALSE(
          Reference::of_probabilities(std::span(targets).first(vocabulary)).fits(unverified));
    }
  }
};

TEST_P(Verify, EmitsTheTargetsDistributionWhateverTheDraft) {
  for (const int vocabulary : {1, 2, 37, 1000}) {
    expect_target(Shape::normal, Shape::normal, vocabulary, 10000);
    expect_target(Shape::flat, Shape::ties, vocabulary, 10000);
    expect_target(Shape::one_hot, Shape::flat, vocabulary, 10000);
    expect_target(Shape::rising, Shape::one_hot, vocabulary, 1000);
  }
  expect_target(Shape::peaked, Shape::ties, 50257, 2000);
  expect_target(Shape::normal, Shape::normal, 262144, 1000);
}

TEST_P(Verify, CountsAcceptedDraftsAfterARejection) {
  const Verified result = verify(2, 3, {0, 0, 1}, {1, 0, 1, 0, 0, 1}, {1, 0, 0, 1, 0, 1, 1, 0});
  EXPECT_THAT(result.ids, ElementsAre(0, 1, -1, -1));
  EXPECT_THAT(result.emitted, ElementsAre(1));
  EXPECT_THAT(result.accepted, ElementsAre(2));
}

TEST_P(Verify, KeepsTheLongestChainOfDraftsThatEqualTheTarget) {
  constexpr int kDrafts = SamplingPlan::kMaxDrafts;
  const std::vector<float> row = {0.3F, 0.7F};
  const Verified result = verify(2, kDrafts, std::vector<TokenId>(50 * kDrafts, 0),
                                 repeated(row, 50 * kDrafts), repeated(row, 50 * (kDrafts + 1)));
  EXPECT_THAT(result.emitted, testing::Each(kDrafts));
}

TEST_P(Verify, DrawsFromTheTargetAtAnIdOutsideTheVocabulary) {
  const Verified result = verify(2, 1, {-1, 2}, {0, 1, 0, 1}, {0, 1, 1, 0, 0, 1, 1, 0});
  EXPECT_THAT(result.ids, ElementsAre(1, -1, 1, -1));
  EXPECT_THAT(result.valid, ElementsAre(1, 1));
}

TEST_P(Verify, FlagsOnlyTheRowsThatCannotBeDrawnFrom) {
  const Verified result =
      verify(2, 1, {1, 1, 1, 1, 1}, {0, 1, 0, kNan, 0, 1, 0, 1, 0, 1},
             {0, kNan, 1, 0, 0, 1, 1, 0, 0, 0, 1, 0, 0, 1, kNan, 1, 0, 1, 0, 1});
  EXPECT_THAT(result.ids, ElementsAre(0, -1, 0, -1, 0, -1, 1, 0, 1, 1));
  EXPECT_THAT(result.valid, ElementsAre(0, 0, 0, 0, 1));
}

TEST_P(Verify, RefusesArraysOfTheWrongSize) {
  EXPECT_THAT([] { verify(2, 1, {0}, {1, 0}, {1, 0}); },
              testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr("target_probabilities")));
}

TREADLE_TEST_ON_DEVICES(Verify);

}  // namespace
}  // namespace treadle
