#pragma once

#include <span>
#include <vector>

#include "backend/cuda/lower/program.h"
#include "exec/executor.h"

namespace treadle::cuda {

inline constexpr int kPageShift = 6;
inline constexpr int kPageSize = 1 << kPageShift;

/// The pages, rings and recurrent state of every layer. A page of one layer is [key or value, head,
/// position, dimension].
///
/// A ring is a few such pages, so attention reads it through a page table like any other. A chunk
/// too long for the ring goes to scratch pages, which all layers share, and its tail is stored
/// after attention.
class KvCache {
 public:
  /// Memory beyond what the layout counts.
  static int64_t scratch_bytes(std::span<const LayerGroup> groups, const ExecutorOptions& options);

  KvCache(const Program& program, const ExecutorOptions& options, const Layout& layout);

  KvView view(int group, int layer) const;
  DeltaState* delta_states() const { return delta_states_.get(); }

  /// Where a slot's ring keeps page `index` of its sequence.
  int ring_page(int group, SlotId slot, int index) const;
  int ring_positions(int group) const { return groups_[group].ring_pages * kPageSize; }
  /// Of one position in one of a group's layers.
  int64_t position_bytes(int group) const;

  void copy_slot(const RingCopy& copy, cudaStream_t stream) const;

 private:
  /// [layer, page] without a window, and [slot, layer, page of the ring] with one.
  struct Group {
    KvView first_layer;
    int layers = 0;
    int ring_pages = 0;
    int64_t layer_bytes = 0;
    DeviceArray<std::byte> memory;
  };

  std::vector<Group> groups_;
  DeviceArray<std::byte> scratch_;
  int64_t slot_states_;
  DeviceArray<DeltaState> delta_states_;  ///< [slot, block, value head]
};

}  // namespace treadle::cuda
