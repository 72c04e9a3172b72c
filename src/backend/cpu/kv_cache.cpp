#include "backend/cpu/kv_cache.h"

#include <algorithm>

#include "backend/cpu/lowering.h"
#include "exec/layout.h"

namespace treadle::cpu {
namespace {

/// Where each delta net's state begins in a slot, in floats, and then where the last ends.
std::vector<size_t> state_offsets(const ModelSpec& spec) {
  std::vector<size_t> offsets{0};
  for (const Block& block : spec.blocks) {
    if (const auto* net = std::get_if<DeltaNetBlock>(&block)) {
      offsets.push_back(offsets.back() + shape_of(*net).state_floats());
    }
  }
  return offsets;
}

}  // namespace

int64_t state_bytes(const ModelSpec& spec) {
  return static_cast<int64_t>(state_offsets(spec).back() * sizeof(float));
}

KvCache::KvCache(const ModelSpec& spec, const Layout& layout, KvType type)
    : type_(type),
      ring_bytes_(layout.ring_bytes),
      state_stride_(layout.state_bytes / sizeof(float)),
      pages_(make_lazy_array<std::byte>(layout.page_count * layout.page_stride(), Usage::dense)),
      rings_(make_lazy_array<std::byte>(layout.slot_count * layout.ring_bytes)),
      states_(make_lazy_array<float>(layout.slot_count * state_stride_)),
      state_offsets_(state_offsets(spec)) {
  std::byte* next_in_page = pages_.get();
  std::byte* next_in_slot = rings_.get();
  for (const Block& block : spec.blocks) {
    const auto* attention = std::get_if<AttentionBlock>(&block);
    if (attention == nullptr || attention->borrows_state) continue;
    const bool slides = attention->window > 0;
    const int positions =
        slides ? ring_length(attention->window, layout.page_size) : layout.page_size;
    const size_t head_bytes = attention->head_size * element_bytes(type);
    std::byte*& next = slides ? next_in_slot : next_in_page;
    stores_.push_back({
        .kind = slides ? KvStore::Kind::rings : KvStore::Kind::pages,
        .keys = next,
        .values = next + positions * head_bytes,
        .page_size = positions,
        .page_stride = static_cast<size_t>(slides ? layout.ring_bytes : layout.page_stride()),
        .position_stride = head_bytes,
        .head_stride = 2 * positions * head_bytes,
    });
    next += attention->kv_heads * stores_.back().head_stride;
  }
}

void KvCache::copy_slot(const RingCopy& copy) {
  if (copy.from == copy.to) return;
  std::copy_n(rings_.get() + index_of(copy.from) * ring_bytes_, ring_bytes_,
              rings_.get() + index_of(copy.to) * ring_bytes_);
  std::copy_n(states_.get() + index_of(copy.from) * state_stride_, state_stride_,
              states_.get() + index_of(copy.to) * state_stride_);
}

}  // namespace treadle::cpu
