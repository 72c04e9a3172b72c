#include "backend/mlx/kv_cache.h"

#include <algorithm>

#include "base/integers.h"
#include "exec/layout.h"

namespace treadle::mlx {
namespace {

constexpr int kTime = 2;

/// Puts `count` entries of `source`, from `first` on, at `place`.
void write(mx::array& target, int place, const mx::array& source, int first, int count) {
  if (count <= 0) return;
  mx::Shape stop = target.shape();
  stop[kTime] = place + count;
  target = mx::slice_update(target, span_of(source, kTime, first, count), {0, 0, place, 0}, stop);
}

mx::array extend_strip(mx::array& strip, const Row& row, const mx::array& fresh) {
  const int shared = std::max(row.write_from - row.start, 0);
  write(strip, row.start + shared, fresh, shared, row.count - shared);
  return span_of(strip, kTime, 0, row.start + row.count);
}

/// Positions [first, end), in the one or two pieces that the ring has them in.
std::vector<mx::array> read_ring(const mx::array& ring, int first, int end) {
  const int length = ring.shape(kTime);
  std::vector<mx::array> pieces;
  while (first < end) {
    const int count = std::min(end - first, length - first % length);
    pieces.push_back(span_of(ring, kTime, first % length, count));
    first += count;
  }
  return pieces;
}

/// Of a chunk longer than the ring, only the tail is stored.
void write_ring(mx::array& ring, const Row& row, const mx::array& fresh) {
  const int length = ring.shape(kTime), count = std::min(row.count, length);
  const int skipped = row.count - count, place = (row.start + skipped) % length;
  const int before_wrap = std::min(count, length - place);
  write(ring, place, fresh, skipped, before_wrap);
  write(ring, 0, fresh, skipped + before_wrap, count - before_wrap);
  // If that was one write of the whole ring, it left a view that keeps the whole chunk alive.
  if (before_wrap == length) ring = mx::contiguous(ring);
}

mx::array extend_ring(mx::array& ring, int window, const Row& row, const mx::array& fresh) {
  const int first = std::max(row.start - window + 1, 0), end = row.start + row.count;
  if (end - first <= ring.shape(kTime)) {
    write_ring(ring, row, fresh);
    return mx::concatenate(read_ring(ring, first, end), kTime);
  }
  // This chunk overwrites what its own first tokens see.
  std::vector<mx::array> pieces = read_ring(ring, first, row.start);
  pieces.push_back(fresh);
  write_ring(ring, row, fresh);
  return mx::concatenate(std::move(pieces), kTime);
}

}  // namespace

KvCache::KvCache(const ModelSpec& spec, const Layout& layout, KvType type) : type_(type) {
  const mx::Dtype stored = type == KvType::fp8 ? mx::uint8 : mx::bfloat16;
  std::vector<Pages::Heads> paged;
  std::vector<mx::array> blank_rings;
  for (const Block& block : spec.blocks) {
    const auto* attention = std::get_if<AttentionBlock>(&block);
    if (attention == nullptr || attention->borrows_state) continue;
    const int window = attention->window, heads = attention->kv_heads, size = attention->head_size;
    states_.push_back({window, static_cast<int>(window > 0 ? blank_rings.size() : paged.size())});
    if (window > 0) {
      const int length = ring_length(window, layout.page_size);
      blank_rings.insert(blank_rings.end(), 2, allocate({1, heads, length, size}, stored));
    } else {
      paged.insert(paged.end(), 2, {heads, size});
    }
  }
  rings_.assign(layout.slot_count, blank_rings);
  pages_.emplace(std::move(paged), stored, layout);
}

void KvCache::copy_rings(const RingCopy& copy) {
  rings_[index_of(copy.to)] = rings_[index_of(copy.from)];
}

mx::array KvCache::extend(int state, int part, const Row& row, const mx::array& fresh) {
  const auto [window, first] = states_[state];
  const bool fp8 = type_ == KvType::fp8;
  const mx::array encoded = fp8 ? mx::to_fp8(fresh) : mx::astype(fresh, mx::bfloat16);
  mx::array& store =
      window > 0 ? rings_[index_of(row.slot)][first + part] : pages_->array(row.slot, first + part);
  const mx::array seen =
      window > 0 ? extend_ring(store, window, row, encoded) : extend_strip(store, row, encoded);
  changed_.push_back(store);
  return fp8 ? mx::from_fp8(seen, mx::bfloat16) : seen;
}

}  // namespace treadle::mlx
