#include "backend/cuda/step/kv_cache.h"

#include <algorithm>

#include "base/integers.h"
#include "exec/layout.h"

namespace treadle::cuda {
namespace {

KvView page_geometry(const AttentionShape& shape, KvType type) {
  const bool fp8 = type == KvType::fp8;
  const int position_stride = shape.head_size * (fp8 ? 1 : 2);
  const int head_stride = kPageSize * position_stride;
  return {.value_offset = int64_t{shape.kv_heads} * head_stride,
          .page_stride = 2 * shape.kv_heads * head_stride,
          .head_stride = head_stride,
          .position_stride = position_stride,
          .page_shift = kPageShift,
          .fp8 = fp8};
}

}  // namespace

int64_t KvCache::scratch_bytes(std::span<const LayerGroup> groups, const ExecutorOptions& options) {
  // A row that needs scratch is longer than a page, and leaves less than a page of it unused.
  const int64_t pages = 2 * ceil_div(options.max_step_tokens, kPageSize);
  int64_t bytes = 0;
  for (const LayerGroup& group : groups) {
    if (group.shape.window == 0) continue;
    bytes = std::max(bytes, pages * page_geometry(group.shape, options.kv_type).page_stride);
  }
  return bytes;
}

KvCache::KvCache(const Program& program, const ExecutorOptions& options, const Layout& layout)
    : scratch_(make_unset_device_array<std::byte>(scratch_bytes(program.groups, options))),
      slot_states_(program.delta_states),
      delta_states_(make_unset_device_array<DeltaState>(slot_states_ * layout.slot_count)) {
  for (const LayerGroup& spec : program.groups) {
    Group& group = groups_.emplace_back(page_geometry(spec.shape, options.kv_type), spec.layers);
    const int window = spec.shape.window;
    group.ring_pages = window == 0 ? 0 : ring_length(window, kPageSize) / kPageSize;
    group.layer_bytes =
        int64_t{window == 0 ? layout.page_count : group.ring_pages} * group.first_layer.page_stride;
    group.memory = make_unset_device_array<std::byte>(group.layers * group.layer_bytes *
                                                      (window == 0 ? 1 : layout.slot_count));
    group.first_layer.keys = group.memory.get();
    group.first_layer.scratch_keys = scratch_.get();
  }
}

KvView KvCache::view(int group, int layer) const {
  KvView view = groups_[group].first_layer;
  view.keys += layer * groups_[group].layer_bytes;
  return view;
}

int KvCache::ring_page(int group, SlotId slot, int index) const {
  const Group& rings = groups_[group];
  return index_of(slot) * rings.layers * rings.ring_pages + index % rings.ring_pages;
}

int64_t KvCache::position_bytes(int group) const {
  return groups_[group].first_layer.page_stride / kPageSize;
}

void KvCache::copy_slot(const RingCopy& copy, cudaStream_t stream) const {
  const auto copy_part = [&](auto* slots, int64_t each) {
    if (each == 0 || copy.from == copy.to) return;
    check(cudaMemcpyAsync(slots + index_of(copy.to) * each, slots + index_of(copy.from) * each,
                          each * sizeof(*slots), cudaMemcpyDeviceToDevice, stream));
  };
  for (const Group& group : groups_) {
    if (group.ring_pages != 0) copy_part(group.memory.get(), group.layers * group.layer_bytes);
  }
  copy_part(delta_states_.get(), slot_states_);
}

}  // namespace treadle::cuda
