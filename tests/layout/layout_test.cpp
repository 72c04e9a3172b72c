#include "exec/layout.h"

#include <gmock/gmock.h>

#include <random>

#include "families/model.h"

namespace treadle {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kGiB = 1 << 30;

// The cache of gpt-oss-20b: 12 sliding and 12 full layers, each of 2 KiB a position.
const ModelSpec kSliding = make_random_model(R"({"model_type": "gpt_oss", "vocab_size": 100,
    "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 24, "num_attention_heads": 8,
    "num_local_experts": 4})")
                               .spec;
// 4 full layers of 256 bytes a position.
const ModelSpec kFull = make_random_model(R"({"model_type": "llama", "vocab_size": 100,
    "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 1,
    "max_position_embeddings": 1000})")
                            .spec;

Layout plan(const ModelSpec& spec, const ExecutorOptions& options, int64_t free_bytes) {
  return plan_layout(spec, with_defaults(options, spec, 256, 2048), {16, free_bytes});
}

TEST(Layout, RingsHoldTheWindowAndTheRewindInWholePages) {
  const int rewind = plan(kSliding, {}, kGiB).ring_rewind;
  EXPECT_GE(rewind, 16 + 2 * (kMaxDrafts + 1));
  for (const int window : {1, 15, 16, 17, 128}) {
    EXPECT_GE(ring_length(window, 16), window + rewind);
    EXPECT_EQ(ring_length(window, 16) % 16, 0);
  }
}

TEST(Layout, AmpleMemoryGivesEveryDefault) {
  const Layout layout = plan(kSliding, {}, 50 * kGiB);
  EXPECT_EQ(layout.max_model_len, 131072);
  EXPECT_EQ(layout.max_sequences, 256);
  EXPECT_EQ(layout.slot_count, 3 * 256);
  EXPECT_EQ(layout.page_bytes, 12 * 2048 * 16);
  EXPECT_EQ(layout.ring_bytes, 12 * 2048 * 160);
  EXPECT_EQ(layout.page_count, (50 * kGiB - 768 * layout.ring_bytes) / layout.page_bytes);
  EXPECT_EQ(plan(kSliding, {.snapshots = false}, 50 * kGiB).slot_count, 256);
}

TEST(Layout, AGapBetweenPagesComesOutOfTheBudgetAndCostsNoContextThatWasAskedFor) {
  const auto plan_gap = [](const ExecutorOptions& options, int64_t gap) {
    return plan_layout(kFull, with_defaults(options, kFull, 256, 2048),
                       {.page_size = 16, .page_gap = gap});
  };
  const int64_t page = plan(kFull, {}, kGiB).page_bytes;
  const Layout spaced = plan_gap({.kv_cache_bytes = 100 * page}, 64);
  EXPECT_EQ(spaced.page_stride(), page + 64);
  EXPECT_EQ(spaced.page_count, 99);
  EXPECT_EQ(plan_gap({.kv_cache_bytes = 100 * page}, page / 10).page_gap, 0);

  ExecutorOptions tight{.kv_cache_bytes = 10 * page};
  tight.max_model_len = 160;
  EXPECT_EQ(plan_gap(tight, 64).max_model_len, 160);
}

TEST(Layout, Fp8HalvesTheBytes) {
  const Layout bf16 = plan(kSliding, {}, kGiB);
  const Layout fp8 = plan(kSliding, {.kv_type = KvType::fp8}, kGiB);
  EXPECT_EQ(2 * fp8.page_bytes, bf16.page_bytes);
  EXPECT_EQ(2 * fp8.ring_bytes, bf16.ring_bytes);
}

TEST(Layout, TakesNoMoreThanCouldBeUsed) {
  const Layout layout = plan(kFull, {.max_model_len = 100, .max_sequences = 3}, 50 * kGiB);
  EXPECT_EQ(layout.page_count, 2 * 3 * 7);
  EXPECT_EQ(layout.slot_count, 3);
  EXPECT_EQ(layout.ring_bytes, 0);
}

TEST(Layout, SequencesShrinkBeforeTheContext) {
  const Layout tight = plan(kSliding, {}, 3600 * kMiB);
  EXPECT_EQ(tight.max_model_len, 131072);
  EXPECT_LT(tight.max_sequences, 256);
  EXPECT_GT(tight.slot_count, tight.max_sequences);

  const Layout tighter = plan(kSliding, {}, 256 * kMiB);
  EXPECT_EQ(tighter.max_model_len, tighter.page_count * 16);
  EXPECT_GT(tighter.max_model_len, 9000);
  EXPECT_GT(tighter.slot_count, tighter.max_sequences);
}

TEST(Layout, RefusesExplicitOptionsWithTheSizes) {
  const auto planning = [](const ModelSpec& spec, ExecutorOptions options) {
    return [&spec, options] { plan(spec, options, kGiB); };
  };
  EXPECT_THAT(planning(kSliding, {.max_model_len = 131072}),
              ThrowsMessage<Error>(AllOf(HasSubstr("1024.00 MiB"), HasSubstr("3072.00 MiB"))));
  EXPECT_THAT(planning(kSliding, {.max_sequences = 1000}),
              ThrowsMessage<Error>(HasSubstr("1000 sequences need 3750.00 MiB")));
  EXPECT_THAT(planning(kFull, {.max_model_len = 1001}),
              ThrowsMessage<InvalidArgument>(HasSubstr("1 to 1000, found 1001")));
  EXPECT_THROW(planning(kFull, {.kv_cache_bytes = 100})(), Error);
  EXPECT_THROW(planning(kFull, {.max_sequences = -1})(), InvalidArgument);
  EXPECT_THROW(planning(kFull, {.max_sequences = 8, .max_step_tokens = 4})(), InvalidArgument);
}

TEST(Layout, EveryPlanFitsItsBudgetAndKeepsExplicitOptions) {
  std::mt19937 random(0);
  const auto sometimes = [&](int limit) { return random() % 2 == 0 ? 0 : int(random() % limit); };
  int planned = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    const ModelSpec& spec = trial % 2 == 0 ? kSliding : kFull;
    const ExecutorOptions options{.max_model_len = sometimes(spec.max_positions),
                                  .max_sequences = sometimes(500),
                                  .max_step_tokens = sometimes(5000),
                                  .snapshots = random() % 2 == 0};
    const int64_t budget = int64_t{1 + sometimes(1000)} << random() % 32;
    Layout layout;
    try {
      layout = plan(spec, options, budget);
    } catch (const Error&) {
      ASSERT_TRUE(options.max_model_len != 0 || options.max_sequences != 0 || budget < 5 * kMiB);
      continue;
    }
    ++planned;
    ASSERT_LE(layout.page_count * layout.page_bytes + layout.slot_count * layout.ring_bytes,
              budget);
    ASSERT_GE(layout.page_count * layout.page_size, layout.max_model_len);
    ASSERT_GE(layout.slot_count, layout.max_sequences);
    ASSERT_GE(layout.max_step_outputs, std::max(layout.max_sequences, kMaxDrafts + 1));
    ASSERT_GE(layout.max_step_tokens, layout.max_sequences);
    ASSERT_TRUE(options.max_model_len == 0 || layout.max_model_len == options.max_model_len);
    ASSERT_TRUE(options.max_sequences == 0 || layout.max_sequences == options.max_sequences);
  }
  EXPECT_GT(planned, 1000);
}

TEST(Layout, RecurrentStateLowersTheSequencesAndTheSnapshots) {
  const auto with_state = [](const ExecutorOptions& options, int64_t free_bytes) {
    return plan_layout(kFull, with_defaults(options, kFull, 256, 2048),
                       {16, free_bytes, /*state_bytes=*/64 * kMiB, /*state_chunk=*/64});
  };
  const Layout layout = with_state({}, 6 * kGiB);
  EXPECT_EQ(layout.slot_bytes(), 64 * kMiB);
  EXPECT_EQ(layout.slot_count, 48);
  EXPECT_EQ(layout.max_sequences, 32);
  EXPECT_EQ(layout.max_model_len, 1000);
  EXPECT_THAT([&] { with_state({.max_sequences = 100}, 6 * kGiB); },
              ThrowsMessage<Error>(HasSubstr("recurrent states of 100 sequences need 6400.00")));
  EXPECT_THAT([&] { with_state({.max_step_tokens = 63}, 6 * kGiB); },
              ThrowsMessage<InvalidArgument>(HasSubstr("chunks of 64")));
}

TEST(Layout, AVeryLongDefaultContextGivesWayToAModestBatch) {
  ModelSpec spec = kFull;
  spec.max_positions = 1 << 24;
  const Layout layout =
      plan_layout(spec, with_defaults({}, spec, 256, 2048), {16, 8 * kGiB, 64 * kMiB});
  EXPECT_EQ(layout.max_sequences, 32);
  EXPECT_EQ(layout.max_model_len, 5 << 20);
}

TEST(Layout, EachBlockCountsAtItsOwnSizeUnlessItBorrows) {
  ModelSpec spec = kFull;
  std::get<AttentionBlock>(spec.blocks[0]).head_size = 512;
  std::get<AttentionBlock>(spec.blocks[6]).borrows_state = true;
  EXPECT_EQ(plan(spec, {}, kGiB).page_bytes, 16 * (2048 + 2 * 256));
}

}  // namespace
}  // namespace treadle
