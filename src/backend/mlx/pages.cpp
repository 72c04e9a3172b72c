#include "backend/mlx/pages.h"

#include <algorithm>
#include <cstring>

#include "backend/mlx/memory_plan.h"

namespace treadle::mlx {
namespace {

std::byte* head_of(mx::array& array, int head) {
  return array.data<std::byte>() + head * (array.nbytes() / array.shape(1));
}

}  // namespace

Pages::Pages(std::vector<Heads> arrays, mx::Dtype type, const Layout& layout)
    : arrays_(std::move(arrays)),
      type_(type),
      layout_(layout),
      pool_(make_lazy_array<std::byte>(layout.page_count * layout.page_bytes)),
      pages_(arrays_.empty() ? 0 : layout.page_count),
      strips_(layout.slot_count) {}

size_t Pages::prepare(std::span<const Row> rows) {
  if (arrays_.empty()) return rows.size();
  std::vector<bool> running(strips_.size());
  const int64_t budget = strip_budget(layout_);
  int64_t needed = 0, added = 0;
  size_t count = 0;
  for (const Row& row : rows) {
    const int pages = pages_wanted(row);
    needed += pages;
    if (needed > budget && count > 0) break;
    added += pages - std::ssize(strips_[index_of(row.slot)].copies);
    running[index_of(row.slot)] = true;
    ++count;
  }
  for (int slot = 0; slot < std::ssize(strips_) && strip_pages_ + added > budget; ++slot) {
    if (!running[slot]) evict(slot);
  }
  for (const Row& row : rows.first(count)) {
    grow(strips_[index_of(row.slot)], pages_wanted(row));
    fill(row);
  }
  return count;
}

int Pages::pages_wanted(const Row& row) const {
  const int held = static_cast<int>(strips_[index_of(row.slot)].copies.size());
  const int end = row.start + row.count;
  return end < held * layout_.page_size ? held : strip_size(end);
}

void Pages::grow(Strip& strip, int pages) {
  if (pages == std::ssize(strip.copies)) return;
  for (size_t i = 0; i < arrays_.size(); ++i) {
    const auto [heads, size] = arrays_[i];
    mx::array larger = allocate({1, heads, pages * layout_.page_size, size}, type_);
    if (i == strip.arrays.size()) {
      strip.arrays.push_back(larger);
      continue;
    }
    mx::array& old = strip.arrays[i];
    for (int head = 0; head < heads; ++head) {
      std::memcpy(head_of(larger, head), head_of(old, head), old.nbytes() / heads);
    }
    old = larger;
  }
  strip_pages_ += pages - std::ssize(strip.copies);
  strip.copies.resize(pages);
}

void Pages::fill(const Row& row) {
  const int end = row.start + row.count, first_written = std::max(row.start, row.write_from);
  for (int index = 0; index * layout_.page_size < end; ++index) {
    const Place place{index_of(row.slot), index};
    const int id = index_of(row.pages[index]);
    Page& page = pages_[id];
    Copy& copy = strips_[place.slot].copies[index];
    if (copy.page != id || copy.version != page.version) {
      vacate(place);
      if (index * layout_.page_size < first_written) {
        write_back(id);
        transfer(id, place, Direction::to_strip);
      }
    }
    if (first_written < std::min(end, (index + 1) * layout_.page_size)) page = {++writes_, place};
    copy = {id, page.version};
  }
}

void Pages::evict(int slot) {
  Strip& strip = strips_[slot];
  for (int index = 0; index < std::ssize(strip.copies); ++index) vacate({slot, index});
  strip_pages_ -= std::ssize(strip.copies);
  strip = {};
}

void Pages::vacate(Place place) {
  const int page = strips_[place.slot].copies[place.index].page;
  if (pages_[page].writer == place) write_back(page);
}

void Pages::write_back(int page) {
  if (const auto writer = std::exchange(pages_[page].writer, std::nullopt)) {
    transfer(page, *writer, Direction::to_pool);
  }
}

void Pages::transfer(int page, Place place, Direction direction) {
  std::byte* in_pool = &pool_[page * layout_.page_bytes];
  for (mx::array& array : strips_[place.slot].arrays) {
    const size_t bytes = layout_.page_size * array.shape(3) * array.itemsize();
    for (int head = 0; head < array.shape(1); ++head, in_pool += bytes) {
      std::byte* const in_strip = head_of(array, head) + place.index * bytes;
      if (direction == Direction::to_pool) {
        std::memcpy(in_pool, in_strip, bytes);
      } else {
        std::memcpy(in_strip, in_pool, bytes);
      }
    }
  }
}

}  // namespace treadle::mlx
