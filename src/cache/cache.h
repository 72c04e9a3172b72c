#pragma once

#include <optional>
#include <vector>

#include "cache/pool.h"
#include "cache/prefix_index.h"
#include "cache/slots.h"
#include "exec/executor.h"

namespace treadle {

/// What the cache holds of a prefix. Valid until the cache next changes.
struct Hit {
  std::vector<PageId> pages;
  /// The position at which to start. If there is no snapshot at the end of the pages, it is
  /// earlier, and the positions between are run again for the slot's sake.
  int resume = 0;
  std::optional<SlotId> snapshot;
  int chunked_end = 0;  ///< As in `Lease`.
};

/// A slot's rings and recurrent state, as they stand after some row.
struct Rings {
  SlotId slot{};
  int end = 0;  ///< The most positions that they have seen, rejected drafts included.
};

/// What a running sequence holds.
struct Lease {
  Rings rings;
  std::vector<PageId> pages;
  int shared = 0;  ///< So many leading pages are in the prefix index, and are never written.
  std::vector<PageId> replaced;  ///< Duplicates of shared pages. A step in flight may name them.
  std::optional<SlotId> pinned;  ///< Its latest snapshot.
  /// The positions before this one take the chunked form: all the whole chunks of its prompt.
  int chunked_end = 0;
};

/// Keeps account of an executor's pages and slots, and of the prefixes that they hold.
///
/// Where recurrent layers have two forms, only what the chunked form computed is shared, and only
/// with sequences that would compute it that way too.
class Cache {
 public:
  Cache(const Layout& layout, bool prefix_caching);

  int available_pages() const { return pages_.available(); }
  int held_pages() const { return pages_.held(); }
  int held_slots() const { return slots_.held(); }
  int pages_for(int positions) const { return ceil_div(positions, layout_.page_size); }
  bool takes_snapshots() const { return prefix_caching_ && layout_.slot_bytes() > 0; }
  bool is_recurrent() const { return layout_.state_bytes > 0; }
  /// The last position, up to this one, at which a sequence with such a prompt can leave a prefix
  /// to others or take one from them.
  int shareable(int position, int prompt_length) const;
  /// Where a snapshot serves the next turn of a conversation that has such a prompt.
  int turn_point(int prompt_length) const;

  /// Looks up a prefix, for a sequence that must start at `resume_limit` or before.
  Hit find(Prefix prefix, int resume_limit) const;

  /// How many more pages would have to be available for `open` to succeed.
  int count_missing_pages(const Hit& hit, int length, int reserve) const;
  /// Takes a slot and pages for `length` positions, if `reserve` pages would still be left.
  std::optional<Lease> open(const Hit& hit, int length, int reserve);
  /// Makes a lease cover `length` positions, or returns false and changes nothing.
  bool grow(Lease& lease, int length);
  /// The last position, up to `end`, at which a row over the lease may end.
  int row_end(const Lease& lease, int end) const;
  /// Makes a row over a lease's positions, and notes that its rings will see them.
  Row row(Lease& lease, int start, int count) const;
  /// Shares the full pages of the prefix, which retired steps have computed. Call it as each of the
  /// sequence's rows retires, with at most one more in flight.
  void commit(Lease& lease, Prefix prefix);
  /// Commits the prefix and gives everything back. The slot stays behind as a snapshot. No step in
  /// flight may name the lease.
  void close(Lease lease, Prefix prefix);

  /// Arranges for the next step to copy the lease's rings, if there is a slot to spare.
  std::optional<Rings> begin_snapshot(const Lease& lease);
  /// Whether a row that passes this position can take a snapshot there itself.
  bool row_can_snapshot(const Lease& lease, int position) const;
  /// Has the row take one at such a position.
  std::optional<Rings> begin_snapshot(Row& row, int position);
  /// Puts the copy to use, once the `computed` positions before it have been committed. While
  /// slots allow, it is not evicted until the lease closes, however long the reply takes.
  void end_snapshot(Lease& lease, Rings snapshot, int computed);
  /// Arranges for the next step to bring the copy back instead, and frees it.
  void restore(Lease& lease, Rings snapshot);
  void discard(Rings snapshot) { slots_.release(snapshot.slot); }

  /// The ring copies that the next step must make.
  std::vector<RingCopy> take_copies();

 private:
  int chunked_end(int prompt_length) const;
  PageId acquire_page();
  void keep_snapshot(const Lease& lease, Rings rings, int computed);
  void unpin(Lease& lease);

  Layout layout_;
  bool prefix_caching_;
  Pool<PageId> pages_;
  PrefixIndex index_;
  Slots slots_;
  int spare_pins_;
  std::vector<RingCopy> copies_;
};

}  // namespace treadle
