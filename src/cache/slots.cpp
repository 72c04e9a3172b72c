#include "cache/slots.h"

namespace treadle {

SlotId Slots::acquire() {
  const SlotId slot = pool_.acquire();
  auto& pages = snapshots_[index_of(slot)].pages;
  for (const PageId page : pages) snapshot_after_.erase(page);
  pages.clear();
  return slot;
}

void Slots::release(SlotId slot, std::span<const PageId> pages, int ring_end) {
  for (const PageId page : pages) {
    forget(page);
    snapshot_after_.emplace(page, slot);
  }
  snapshots_[index_of(slot)] = {{pages.begin(), pages.end()}, ring_end};
  unpin(slot);
}

std::optional<SlotId> Slots::snapshot_after(PageId page) const {
  const auto found = snapshot_after_.find(page);
  if (found == snapshot_after_.end()) return std::nullopt;
  return found->second;
}

int Slots::use(SlotId snapshot) {
  pin(snapshot);
  unpin(snapshot);
  return snapshots_[index_of(snapshot)].ring_end;
}

void Slots::forget(PageId page) {
  const auto entry = snapshot_after_.extract(page);
  if (entry.empty()) return;
  const SlotId slot = entry.mapped();
  auto& pages = snapshots_[index_of(slot)].pages;
  std::erase(pages, page);
  if (!pages.empty()) return;
  pin(slot);
  unpin(slot);
}

}  // namespace treadle
