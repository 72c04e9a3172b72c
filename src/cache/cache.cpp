#include "cache/cache.h"

#include <algorithm>
#include <utility>

namespace treadle {

Cache::Cache(const Layout& layout, bool prefix_caching)
    : layout_(layout),
      prefix_caching_(prefix_caching),
      pages_(layout.page_count),
      index_(layout.page_size),
      slots_(layout.slot_count),
      // Every sequence keeps its slot, and half of the others stay open to new snapshots.
      spare_pins_((layout.slot_count - layout.max_sequences) / 2) {}

int Cache::chunked_end(int prompt_length) const {
  return layout_.state_chunk == 0 ? 0 : prompt_length - prompt_length % layout_.state_chunk;
}

int Cache::shareable(int position, int prompt_length) const {
  if (layout_.state_chunk == 0) return position - position % layout_.page_size;
  return chunked_end(std::min(position, prompt_length));
}

int Cache::turn_point(int prompt_length) const {
  // The next turn may lack the tokens that open the reply. Rings can be wound back over them.
  constexpr int kReplyOpening = 16;
  if (!is_recurrent()) return prompt_length;
  return shareable(std::max(prompt_length - kReplyOpening, 0), prompt_length);
}

Hit Cache::find(Prefix prefix, int resume_limit) const {
  prefix.tokens = prefix.tokens.first(shareable(std::ssize(prefix.tokens), prefix.prompt_length));
  Hit hit{.pages = index_.find(prefix), .chunked_end = chunked_end(prefix.prompt_length)};
  int count = std::min<int>(hit.pages.size(), resume_limit / layout_.page_size);
  for (; takes_snapshots() && count > 0; --count) {
    hit.snapshot = slots_.snapshot_after(hit.pages[count - 1]);
    if (hit.snapshot) break;
  }
  hit.resume = count * layout_.page_size;
  return hit;
}

int Cache::count_missing_pages(const Hit& hit, int length, int reserve) const {
  const auto held = std::ranges::count_if(hit.pages, [&](PageId p) { return pages_.is_held(p); });
  return std::max<int>(pages_for(length) - held + reserve - pages_.available(), 0);
}

std::optional<Lease> Cache::open(const Hit& hit, int length, int reserve) {
  if (slots_.available() == 0 || count_missing_pages(hit, length, reserve) > 0) return std::nullopt;
  Lease lease{.pages = hit.pages,
              .shared = static_cast<int>(hit.pages.size()),
              .chunked_end = hit.chunked_end};
  for (const PageId page : hit.pages) pages_.retain(page);
  if (hit.snapshot) lease.rings.end = slots_.use(*hit.snapshot);
  lease.rings.slot = slots_.acquire();
  // If the snapshot had the last slot, the sequence has just taken it over.
  if (hit.snapshot && *hit.snapshot != lease.rings.slot) {
    copies_.push_back({*hit.snapshot, lease.rings.slot});
  }
  grow(lease, length);
  return lease;
}

bool Cache::grow(Lease& lease, int length) {
  const int wanted = pages_for(length);
  if (wanted - std::ssize(lease.pages) > pages_.available()) return false;
  while (std::ssize(lease.pages) < wanted) lease.pages.push_back(acquire_page());
  return true;
}

PageId Cache::acquire_page() {
  const PageId page = pages_.acquire();
  index_.erase(page);
  slots_.forget(page);
  return page;
}

int Cache::row_end(const Lease& lease, int end) const {
  return end < lease.chunked_end ? chunked_end(end) : end;
}

Row Cache::row(Lease& lease, int start, int count) const {
  const int end = start + count;
  lease.rings.end = std::max(lease.rings.end, end);
  return {.slot = lease.rings.slot,
          .start = start,
          .count = count,
          .write_from = std::min(lease.shared * layout_.page_size, end),
          .pages = std::span(lease.pages).first(pages_for(end)),
          .chunked = std::clamp(lease.chunked_end - start, 0, count)};
}

void Cache::commit(Lease& lease, Prefix prefix) {
  if (!prefix_caching_) return;
  for (const PageId page : lease.replaced) pages_.release(page, false);
  lease.replaced.clear();
  const int end = shareable(std::ssize(prefix.tokens), prefix.prompt_length);
  for (; lease.shared * layout_.page_size < end; ++lease.shared) {
    PageId& page = lease.pages[lease.shared];
    const PageId indexed = index_.insert(prefix, std::span(lease.pages).first(lease.shared + 1));
    if (indexed == page) continue;
    // Another sequence got there first, with the same bits.
    pages_.retain(indexed);
    lease.replaced.push_back(std::exchange(page, indexed));
  }
}

void Cache::close(Lease lease, Prefix prefix) {
  commit(lease, prefix);
  keep_snapshot(lease, lease.rings, std::ssize(prefix.tokens));
  unpin(lease);
  for (const PageId page : lease.replaced) pages_.release(page, false);
  // Last page first: eviction then takes a page only after all that follow it.
  for (int i = std::ssize(lease.pages) - 1; i >= 0; --i) {
    pages_.release(lease.pages[i], i < lease.shared);
  }
}

std::optional<Rings> Cache::begin_snapshot(const Lease& lease) {
  if (slots_.available() == 0) return std::nullopt;
  const SlotId slot = slots_.acquire();
  copies_.push_back({lease.rings.slot, slot});
  return Rings{slot, lease.rings.end};
}

bool Cache::row_can_snapshot(const Lease& lease, int position) const {
  return layout_.ring_bytes == 0 && position <= lease.chunked_end &&
         position == chunked_end(position);
}

std::optional<Rings> Cache::begin_snapshot(Row& row, int position) {
  if (slots_.available() == 0) return std::nullopt;
  row.snapshot_after = position - row.start;
  row.snapshot = slots_.acquire();
  return Rings{row.snapshot, position};
}

void Cache::end_snapshot(Lease& lease, Rings snapshot, int computed) {
  unpin(lease);
  if (spare_pins_ > 0) {
    --spare_pins_;
    slots_.pin(snapshot.slot);
    lease.pinned = snapshot.slot;
  }
  keep_snapshot(lease, snapshot, std::min(computed, snapshot.end));
}

void Cache::restore(Lease& lease, Rings snapshot) {
  copies_.push_back({snapshot.slot, lease.rings.slot});
  lease.rings.end = snapshot.end;
  discard(snapshot);
}

/// Lets go of a slot, whose rings then serve every page boundary to which they can be wound back.
void Cache::keep_snapshot(const Lease& lease, Rings rings, int computed) {
  const int first = pages_for(std::max(rings.end - (is_recurrent() ? 0 : layout_.ring_rewind), 1));
  const int last = std::min(lease.shared, computed / layout_.page_size);
  std::span<const PageId> pages;
  if (takes_snapshots() && first <= last) {
    pages = std::span(lease.pages).subspan(first - 1, last - first + 1);
  }
  slots_.release(rings.slot, pages, rings.end);
}

void Cache::unpin(Lease& lease) {
  if (!lease.pinned) return;
  slots_.unpin(*std::exchange(lease.pinned, std::nullopt));
  ++spare_pins_;
}

std::vector<RingCopy> Cache::take_copies() { return std::exchange(copies_, {}); }

}  // namespace treadle
