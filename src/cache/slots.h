#pragma once

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "cache/pool.h"
#include "treadle/types.h"

namespace treadle {

/// The slots. Those that no sequence holds keep snapshots, each of which lets a sequence
/// resume after certain cached pages.
class Slots {
 public:
  explicit Slots(int count) : pool_(count), snapshots_(count) {}

  int held() const { return pool_.held(); }
  int available() const { return pool_.available(); }

  /// Gives up the least recently used snapshot if no slot is free.
  SlotId acquire();
  /// Frees a slot or, given pages, keeps it as the snapshot that resumes after each of them.
  /// Its rings have seen `ring_end` positions.
  void release(SlotId slot, std::span<const PageId> pages = {}, int ring_end = 0);

  std::optional<SlotId> snapshot_after(PageId page) const;
  /// Marks a snapshot as just used, and returns its `ring_end`.
  int use(SlotId snapshot);
  /// Shields a slot's snapshot from eviction until `unpin`.
  void pin(SlotId slot) { pool_.retain(slot); }
  void unpin(SlotId slot) { pool_.release(slot, !snapshots_[index_of(slot)].pages.empty()); }
  /// Nothing will resume after this page again. Frees a snapshot that served no other.
  void forget(PageId page);

 private:
  struct Snapshot {
    std::vector<PageId> pages;
    int ring_end = 0;
  };

  Pool<SlotId> pool_;
  std::vector<Snapshot> snapshots_;  ///< By slot.
  std::unordered_map<PageId, SlotId> snapshot_after_;
};

}  // namespace treadle
