#pragma once

#include <cassert>
#include <list>
#include <vector>

#include "base/integers.h"

namespace treadle {

/// Reference-counted ids: pages or slots. An id that nobody holds is either free, or kept for its
/// contents until there is nothing else to give.
template <class Id>
class Pool {
 public:
  explicit Pool(int capacity) : capacity_(capacity) {}

  int held() const { return held_; }
  int available() const { return capacity_ - held_; }
  bool is_held(Id id) const { return entries_[index_of(id)].references > 0; }

  /// Gives the id freed last, else the lowest never used, so that memory is touched only as it is
  /// needed. Failing those, gives the one kept longest, whose contents the caller must forget.
  Id acquire() {
    assert(available() > 0);
    Id id{};
    if (!free_.empty()) {
      id = free_.back();
      free_.pop_back();
    } else if (std::ssize(entries_) < capacity_) {
      id = static_cast<Id>(entries_.size());
      entries_.emplace_back();
    } else {
      id = kept_.front();
      kept_.pop_front();
    }
    entries_[index_of(id)].references = 1;
    ++held_;
    return id;
  }

  /// Takes another reference to an id that is held or kept.
  void retain(Id id) {
    Entry& entry = entries_[index_of(id)];
    if (entry.references++ > 0) return;
    kept_.erase(entry.place);
    ++held_;
  }

  void release(Id id, bool keep) {
    Entry& entry = entries_[index_of(id)];
    if (--entry.references > 0) return;
    --held_;
    if (keep) {
      entry.place = kept_.insert(kept_.end(), id);
    } else {
      free_.push_back(id);
    }
  }

 private:
  struct Entry {
    int references = 0;
    std::list<Id>::iterator place;  ///< In `kept_`, while it is there.
  };

  int capacity_;
  int held_ = 0;
  std::vector<Entry> entries_;  ///< Of the ids used so far.
  std::vector<Id> free_;
  std::list<Id> kept_;  ///< Least recently released first.
};

}  // namespace treadle
