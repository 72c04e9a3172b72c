#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "backend/mlx/runtime.h"
#include "base/integers.h"
#include "base/machine.h"
#include "exec/step.h"

namespace treadle::mlx {

/// Pages, for an attention that takes no page table.
///
/// A slot has a strip: its sequence's pages side by side, in arrays that steps extend in place. A
/// page stays in the strip that wrote it until another slot names it or its place is wanted, and
/// only then moves to the pool. So the strips are a write-back cache of the pool, and a prefix hit
/// is a copy. Strips together stay within `strip_budget`.
///
/// The host makes those copies, so no step may be running during any call.
class Pages {
 public:
  struct Heads {
    int count = 0;
    int size = 0;
  };

  /// A strip has a [1, count, positions, size] array for each of `arrays`.
  Pages(std::vector<Heads> arrays, mx::Dtype type, const Layout& layout);

  /// Makes strips hold the earlier positions of the first rows, with room for their new ones, which
  /// must then be written. Returns how many rows there is memory for: at least one.
  size_t prepare(std::span<const Row> rows);

  mx::array& array(SlotId slot, int index) { return strips_[index_of(slot)].arrays[index]; }

 private:
  struct Place {
    int slot = 0;
    int index = 0;  ///< Of a page in the strip.

    bool operator==(const Place&) const = default;
  };
  struct Page {
    int64_t version = 0;          ///< Of the last write. No two writes have the same.
    std::optional<Place> writer;  ///< Set while the pool's copy is out of date.
  };
  struct Copy {
    int page = 0;
    int64_t version = -1;
  };
  struct Strip {
    std::vector<mx::array> arrays;
    std::vector<Copy> copies;
  };
  enum class Direction { to_pool, to_strip };

  int pages_wanted(const Row& row) const;
  void grow(Strip& strip, int pages);
  void fill(const Row& row);
  void evict(int slot);
  void vacate(Place place);
  void write_back(int page);
  void transfer(int page, Place place, Direction direction);

  std::vector<Heads> arrays_;
  mx::Dtype type_;
  Layout layout_;
  LazyArray<std::byte> pool_;  ///< [page, array, head, position, dimension]
  std::vector<Page> pages_;
  std::vector<Strip> strips_;
  int64_t strip_pages_ = 0;
  int64_t writes_ = 0;
};

}  // namespace treadle::mlx
