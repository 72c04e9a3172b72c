#include "cache/cache.h"

#include <gmock/gmock.h>

#include <vector>

namespace treadle {
namespace {

using testing::ElementsAre;
using Tokens = std::vector<TokenId>;

Layout small_layout(int pages, int slots, bool rings) {
  return {.page_size = 2,
          .page_count = pages,
          .slot_count = slots,
          .ring_bytes = rings ? 1 : 0,
          .ring_rewind = 2};
}

Hit find(const Cache& cache, const Tokens& tokens, std::string_view partition = "") {
  return cache.find({partition, tokens}, static_cast<int>(tokens.size()));
}

/// Does to the cache what running the tokens to their end would.
void compute(Cache& cache, const Tokens& tokens, std::string_view partition = "") {
  const int length = static_cast<int>(tokens.size());
  Lease lease = cache.open(find(cache, tokens, partition), length, 0).value();
  cache.row(lease, 0, length);
  cache.close(std::move(lease), {partition, tokens});
}

TEST(Pool, GivesFreedIdsThenNewOnesThenTheLongestKept) {
  Pool<PageId> pool(4);
  for (const int id : {0, 1, 2}) EXPECT_EQ(pool.acquire(), PageId{id});
  pool.release(PageId{2}, true);
  pool.release(PageId{0}, true);
  pool.release(PageId{1}, false);
  for (const int id : {1, 3, 2, 0}) EXPECT_EQ(pool.acquire(), PageId{id});
  EXPECT_EQ(pool.available(), 0);
}

TEST(Cache, MatchesWholePagesAfterTheSamePrefixOnly) {
  Cache cache(small_layout(8, 2, false), true);
  compute(cache, {1, 2, 3, 4, 5});
  EXPECT_EQ(find(cache, {1, 2, 3, 4, 5, 6}).resume, 4);
  EXPECT_EQ(find(cache, {1, 2, 3, 9}).resume, 2);
  EXPECT_EQ(find(cache, {3, 4}).resume, 0);
  EXPECT_EQ(find(cache, {9, 2, 3, 4}).resume, 0);
}

TEST(Cache, KeepsPartitionsApart) {
  Cache cache(small_layout(8, 2, false), true);
  compute(cache, {1, 2, 3, 4}, "a");
  EXPECT_EQ(find(cache, {1, 2, 3, 4}, "a").resume, 4);
  for (const std::string_view other : {std::string_view(), {"b"}, {"a\0", 2}}) {
    EXPECT_EQ(find(cache, {1, 2, 3, 4}, other).resume, 0);
  }
}

TEST(Cache, EvictsTheEndOfTheLeastRecentlyUsedPrefix) {
  Cache cache(small_layout(4, 2, false), true);
  compute(cache, {1, 2, 3, 4});
  compute(cache, {5, 6, 7, 8});
  compute(cache, {1, 2, 3, 4});
  compute(cache, {9, 9});
  EXPECT_EQ(find(cache, {1, 2, 3, 4}).resume, 4);
  EXPECT_EQ(find(cache, {5, 6, 7, 8}).resume, 2);
}

TEST(Cache, RefusesALeaseWithoutChangingAnything) {
  Cache cache(small_layout(4, 2, false), true);
  compute(cache, {1, 2, 3, 4});
  EXPECT_FALSE(cache.open(find(cache, {1, 2}), 8, 1));
  EXPECT_EQ(cache.held_pages() + cache.held_slots(), 0);
  EXPECT_EQ(find(cache, {1, 2, 3, 4}).resume, 4);
}

TEST(Cache, FreesADuplicatePageOnlyAfterTheNextRowRetires) {
  Cache cache(small_layout(4, 2, false), true);
  const Tokens tokens{1, 2};
  Lease first = cache.open({}, 2, 0).value();
  Lease second = cache.open({}, 2, 0).value();
  cache.commit(first, {"", tokens});
  cache.commit(second, {"", tokens});
  EXPECT_EQ(second.pages, first.pages);
  EXPECT_EQ(cache.held_pages(), 2);
  cache.commit(second, {"", tokens});
  EXPECT_EQ(cache.held_pages(), 1);
}

TEST(Cache, RingsResumeOnlyWhereASnapshotCanBeWoundBackTo) {
  Cache cache(small_layout(8, 2, true), true);
  compute(cache, {1, 2, 3, 4, 5, 6});
  EXPECT_EQ(find(cache, {1, 2, 3, 4, 5, 6}).resume, 6);
  EXPECT_EQ(find(cache, {1, 2, 3, 4}).resume, 4);
  const Hit early = find(cache, {1, 2});
  EXPECT_THAT(early.pages, ElementsAre(PageId{0}));
  EXPECT_EQ(early.resume, 0);
}

TEST(Cache, GivesUpTheLeastRecentlyUsedSnapshotForASlot) {
  Cache cache(small_layout(8, 2, true), true);
  for (const TokenId token : {1, 2, 3}) compute(cache, {token, token});
  EXPECT_EQ(find(cache, {1, 1}).resume, 0);
  EXPECT_EQ(find(cache, {2, 2}).resume, 2);
  EXPECT_EQ(find(cache, {3, 3}).resume, 2);
}

TEST(Cache, ASnapshotGoesWithItsPages) {
  Cache cache(small_layout(1, 3, true), true);
  compute(cache, {1, 1});
  Lease lease = cache.open({}, 2, 0).value();
  // The page now holds other tokens, and has no snapshot yet.
  cache.commit(lease, {"", Tokens{2, 2}});
  EXPECT_EQ(find(cache, {2, 2}).resume, 0);
}

}  // namespace
}  // namespace treadle
