// Rings, recurrent state, snapshots, and pages that are shared or used again.

#include <algorithm>

#include "conformance/fixture.h"

namespace treadle::conformance {
namespace {

using enum Chunk::Outputs;

TEST_P(Conformance, RingsHoldChunksAroundTheWindow) {
  const int window = window_of(spec());
  if (window == 0) GTEST_SKIP() << "no layer slides";
  const std::vector<std::vector<int>> plans = {
      {window - 1, 1, 1, 1, window},
      {window, 1, window + 1, 1},
      {window + 1, window - 1, 2},
      {3, 2 * (window + layout().ring_rewind) + 21, 1, 7},
  };
  for (const std::vector<int>& plan : plans) {
    Sequence& sequence = driver().open(long_text().tokens);
    for (const int count : plan) driver().step({{&sequence, count}});
    EXPECT_TRUE(same_bits(sequence.logits, long_text().logits)) << testing::PrintToString(plan);
    driver().close(sequence);
  }
}

TEST_P(Conformance, SequencesRewind) {
  if (layout().state_bytes > 0) GTEST_SKIP() << "recurrent state takes back only drafts";
  Sequence& sequence = driver().open(long_text().tokens);
  for (const int rewind : {1, kMaxDrafts, layout().ring_rewind}) {
    // The wrong tokens end a long chunk, and then come alone.
    for (const int right : {window_of(spec()) + 70, 0}) {
      const int resume = sequence.position + right;
      std::ranges::copy(noise(rewind), sequence.tokens.begin() + resume);
      driver().step({{&sequence, right + rewind, none}});
      sequence.tokens = long_text().tokens;
      sequence.position = resume;
      sequence.logits.clear();
      driver().step({{&sequence, 1}});
      driver().step({{&sequence, 3}});
      ASSERT_TRUE(same_bits(sequence.logits, long_text().logits)) << "rewound by " << rewind;
    }
  }
}

TEST_P(Conformance, ASlotOrItsCopyResumesAtAnyDraft) {
  Sequence& sequence = driver().open(text(1).tokens);
  SlotId other = driver().open(noise(1)).slot;
  for (int kept = 0; kept <= kMaxDrafts; ++kept) {
    // The first row has more than one token before its drafts, and each later one follows drafts.
    const int sure = kept == 0 ? 30 : 1;
    const int resume = sequence.position + sure + kept;
    std::ranges::copy(noise(kMaxDrafts - kept + 1), sequence.tokens.begin() + resume);
    Step step;
    Row& row = driver().add_row(step, sequence, sure + kMaxDrafts);
    row.samples = true;
    row.drafts = kMaxDrafts;
    executor().submit(step);
    executor().wait();
    sequence.tokens = text(1).tokens;
    sequence.position = resume;
    if (kept % 2 == 0) continue;

    std::swap(sequence.slot, other);
    sequence.admitted = false;
    driver().step({{&sequence, kept}}, {{other, sequence.slot}});
    ASSERT_TRUE(same_bits(sequence.logits, text(1).logits)) << "after " << kept << " drafts";
  }
}

TEST_P(Conformance, SnapshotsResumeAnotherSequence) {
  if (layout().slot_bytes() == 0) GTEST_SKIP() << "pages hold everything";
  ASSERT_GT(layout().slot_count, layout().max_sequences);
  const SlotId snapshot{layout().slot_count - 1};
  const int shared_pages = (window_of(spec()) + 100) / layout().page_size;
  const int shared = shared_pages * layout().page_size;

  for (const int past : {0, 1, layout().ring_rewind}) {
    if (past > 0 && layout().state_bytes > 0) break;
    // The donor has a history of its own after the shared pages, and runs on.
    Tokens tokens = noise(shared + past + 50);
    std::ranges::copy(long_text().first(shared), tokens.begin());
    Sequence& donor = driver().open(tokens);
    driver().step({{&donor, shared + past, none}});
    driver().step({{&donor, 50, none}}, {{donor.slot, snapshot}});

    for (const bool by_way_of_another : {false, true}) {
      Sequence& heir = driver().open(long_text().first(shared + 40));
      std::copy_n(donor.pages.begin(), shared_pages, heir.pages.begin());
      heir.position = heir.write_from = shared;
      if (by_way_of_another) {
        driver().step({}, {{snapshot, donor.slot}, {donor.slot, heir.slot}});
        driver().step({{&heir, 1}});
      } else {
        driver().step({{&heir, 30}}, {{snapshot, heir.slot}});
      }
      driver().advance(heir, heir.left());
      EXPECT_TRUE(same_bits(heir.logits, long_text().logits))
          << "from a snapshot " << past << " past position " << shared;
    }
  }
}

TEST_P(Conformance, SharedPagesAreReadAndNeverWritten) {
  const int shared = 2 * layout().page_size;
  const Tokens tokens = long_text().first(shared + 30);
  Sequence& owner = driver().open(tokens);
  driver().step({{&owner, shared, none}});
  const auto borrow = [&](const Tokens& own_tokens, int start) -> Sequence& {
    Sequence& borrower = driver().open(own_tokens);
    std::copy_n(owner.pages.begin(), 2, borrower.pages.begin());
    borrower.write_from = shared;
    borrower.position = start;
    return borrower;
  };

  // Other tokens would spoil the pages if they were written, in a chunk or singly.
  Sequence& vandal = borrow(noise(shared + 5), 0);
  driver().step({{&vandal, 1}});
  driver().step({{&vandal, 4}});
  driver().step({{&vandal, vandal.left()}});

  // Without a snapshot, a slot is rebuilt from the start.
  Sequence& borrower = borrow(tokens, layout().slot_bytes() == 0 ? shared - 1 : 0);
  driver().step({{&borrower, borrower.left()}, {&owner, owner.left()}});
  EXPECT_TRUE(same_bits(owner.logits, long_text().logits));
  EXPECT_TRUE(same_bits(borrower.logits, long_text().logits));
}

TEST_P(Conformance, UsedPagesAndSlotsLeaveNoTrace) {
  Sequence& first = driver().open(noise(2 * kShortLength));
  driver().step({{&first, first.left(), last}});
  driver().close(first);

  Sequence& second = driver().open(text(1).tokens);
  ASSERT_EQ(second.slot, first.slot);
  ASSERT_EQ(second.pages[0], first.pages[0]);
  for (const int count : {1, 1, 5, 40, 1, 100}) driver().step({{&second, count}});
  EXPECT_TRUE(same_bits(second.logits, text(1).logits));
}

}  // namespace
}  // namespace treadle::conformance
