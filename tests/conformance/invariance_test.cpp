// A token's logits are the same bits however its sequence is cut into chunks and batched.

#include <algorithm>
#include <utility>

#include "conformance/fixture.h"

namespace treadle::conformance {
namespace {

using enum Chunk::Outputs;

constexpr int kStepSizes[] = {1, 2, 3, 8, 9, 16, 17, 33, 65, 130, 300};

TEST_P(Conformance, ScatteredPagesMatchContiguous) {
  EXPECT_TRUE(same_bits(driver().run_alone(long_text().tokens), long_text().logits));
}

TEST_P(Conformance, DecodeMatchesPrefill) {
  // From the start, and then across each power of two, where attention may change its plan.
  Sequence& sequence = driver().open(long_text().tokens);
  const auto decode = [&](int count) {
    for (; count > 0; --count) driver().step({{&sequence, 1}});
  };
  decode(140);
  for (const int boundary : {256, 512, 1024, 2048, 3072, model().length - 3}) {
    if (boundary > model().length) continue;
    driver().step({{&sequence, boundary - 3 - sequence.position, none}});
    decode(6);
  }
  EXPECT_TRUE(same_bits(sequence.logits, long_text().logits));
}

TEST_P(Conformance, ChunksOfAnySizeMatch) {
  Sequence& sequence = driver().open(long_text().tokens);
  while (sequence.left() > 0) {
    for (const int size : kStepSizes) {
      if (sequence.left() == 0) break;
      sequence.logits.clear();
      driver().step({{&sequence, std::min(size, sequence.left())}});
      ASSERT_TRUE(same_bits(sequence.logits, long_text().logits)) << "a chunk of " << size;
    }
  }
}

TEST_P(Conformance, TheLargestStepMatches) {
  Sequence& sequence = driver().open(long_text().tokens);
  driver().step({{&sequence, layout().max_step_tokens, last}});
  EXPECT_TRUE(same_bits(sequence.logits, long_text().logits));
  driver().advance(sequence, 20);
  EXPECT_TRUE(same_bits(sequence.logits, long_text().logits)) << "after it";
}

TEST_P(Conformance, BatchesOfAnySizeMatch) {
  // One long context, a few that pass the windows, and many short ones.
  std::vector<Sequence*> sequences;
  std::vector<Chunk> prompts;
  for (int i = 0; i < 300; ++i) {
    const int prompt = i == 0 ? model().length - 50 : i < 4 ? 46 * i : 1 + i % 4;
    Sequence& sequence = driver().open(text(i).first(prompt + std::size(kStepSizes)));
    sequences.push_back(&sequence);
    if (i > 0) prompts.push_back({&sequence, prompt, i % 7 == 0 ? none : last});
    if (i == 0) driver().advance(sequence, prompt);
  }
  const auto check = [&](size_t rows, const std::string& what) {
    for (size_t i = 0; i < rows; ++i) {
      if (sequences[i]->logits.empty()) continue;
      ASSERT_TRUE(same_bits(sequences[i]->logits, text(i).logits)) << "row " << i << " of " << what;
      sequences[i]->logits.clear();
    }
  };
  driver().step(prompts);
  check(sequences.size(), "a step of 299 prompts and over 1,000 tokens");

  for (const int rows : kStepSizes) {
    std::vector<Chunk> decodes;
    for (int i = rows - 1; i >= 0; --i) decodes.push_back({sequences[i], 1});
    driver().step(decodes);
    check(rows, std::to_string(rows) + " decodes");
  }
}

TEST_P(Conformance, PrefillsMixedWithDecodesMatch) {
  std::mt19937 random(3);
  std::vector<Sequence*> sequences(6);
  for (int i = 0; i < 6; ++i) sequences[i] = &driver().open(text(i).first(kShortLength));
  while (std::ranges::any_of(sequences, &Sequence::left)) {
    std::vector<Chunk> chunks;
    for (Sequence* sequence : sequences) {
      const int most = random() % 3 == 0 ? 70 : random() % 2 == 0 ? 8 : 1;
      const int count = std::min<int>(1 + random() % most, sequence->left());
      if (count > 0) chunks.push_back({sequence, count, Chunk::Outputs(random() % 3)});
    }
    std::ranges::shuffle(chunks, random);
    driver().step(chunks);
  }
  for (size_t i = 0; i < sequences.size(); ++i) {
    EXPECT_TRUE(same_bits(sequences[i]->logits, text(i).logits)) << "sequence " << i;
  }
}

TEST_P(Conformance, TheChunkedFormMatchesHoweverItIsCutBatchedOrResumed) {
  const int chunk = layout().state_chunk;
  if (chunk == 0) GTEST_SKIP() << "there is only one form";
  const int chunked_end = 9 * chunk;
  const Tokens tokens = long_text().first(chunked_end + 90);
  const Logits expected = driver().run_alone(tokens, chunked_end);

  // Each row of a plan runs in one step with those of the other plans.
  const std::vector<std::vector<int>> plans = {{chunked_end + 20, 1, 1, 68},
                                               {chunk, 2 * chunk, 6 * chunk, 90},
                                               {4 * chunk, chunk, 4 * chunk + 63, 27}};
  std::vector<Sequence*> sequences;
  for (size_t i = 0; i < plans.size(); ++i) {
    sequences.push_back(&driver().open(tokens));
    sequences.back()->chunked_end = chunked_end;
  }
  Sequence& decoding = driver().open(text(1).tokens);
  const SlotId spare = driver().open(noise(1)).slot;
  for (size_t row = 0; row < 4; ++row) {
    std::vector<Chunk> chunks{{&decoding, 1}};
    for (size_t i = 0; i < plans.size(); ++i) chunks.push_back({sequences[i], plans[i][row]});
    std::vector<RingCopy> copies;
    if (row == 2) {
      copies.push_back({std::exchange(sequences[1]->slot, spare), spare});
      sequences[1]->admitted = false;
    }
    driver().step(chunks, copies);
  }
  for (size_t i = 0; i < plans.size(); ++i) {
    EXPECT_TRUE(same_bits(sequences[i]->logits, expected)) << "plan " << i;
  }
  EXPECT_TRUE(same_bits(decoding.logits, text(1).logits));
}

}  // namespace
}  // namespace treadle::conformance
