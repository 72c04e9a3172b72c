#pragma once

#include <vector>

#include "backend/cpu/kernels/kv_store.h"
#include "base/machine.h"
#include "exec/executor.h"
#include "model/spec.h"

namespace treadle::cpu {

/// What one slot holds of recurrent state.
int64_t state_bytes(const ModelSpec& spec);

/// The pages, the rings and the recurrent state. Each page, and each slot's rings, are one run of
/// memory laid out [layer, KV head, keys or values, position, dimension], so none is taken until it
/// is first used.
class KvCache {
 public:
  KvCache(const ModelSpec& spec, const Layout& layout, KvType type);

  KvType type() const { return type_; }
  const KvStore& store(int state) const { return stores_[state]; }
  /// A delta net's state in slot 0. That in each next slot is `state_stride()` further on.
  float* recurrent(int state) const { return states_.get() + state_offsets_[state]; }
  size_t state_stride() const { return state_stride_; }
  void copy_slot(const RingCopy& copy);

 private:
  KvType type_;
  size_t ring_bytes_;
  size_t state_stride_;
  LazyArray<std::byte> pages_, rings_;
  LazyArray<float> states_;
  std::vector<size_t> state_offsets_;
  std::vector<KvStore> stores_;
};

}  // namespace treadle::cpu
