#pragma once

#include <optional>
#include <vector>

#include "backend/mlx/pages.h"
#include "model/spec.h"

namespace treadle::mlx {

/// Keys and values, as [1, KV heads, positions, head size] arrays.
///
/// MLX updates an array in place when nothing else holds it, and otherwise copies it first. Slots
/// can therefore share a ring until one of them writes.
class KvCache {
 public:
  KvCache(const ModelSpec& spec, const Layout& layout, KvType type);

  void copy_rings(const RingCopy& copy);
  /// See `Pages::prepare`.
  size_t prepare(std::span<const Row> rows) { return pages_->prepare(rows); }

  /// Stores a row's float32 keys (`part` 0) or values (1). Returns all that its tokens can see, as
  /// BF16 in time order, ending with their own.
  mx::array extend(int state, int part, const Row& row, const mx::array& fresh);

  /// The arrays that `extend` has changed since the last call, which must be evaluated.
  std::vector<mx::array> take_changed() { return std::exchange(changed_, {}); }
  int64_t element_bytes() const { return type_ == KvType::fp8 ? 1 : 2; }

 private:
  struct State {
    int window = 0;
    int first = 0;  ///< Index of its keys among a slot's rings or strip. Its values follow.
  };

  KvType type_;
  std::vector<State> states_;
  std::vector<std::vector<mx::array>> rings_;  ///< By slot.
  std::optional<Pages> pages_;
  std::vector<mx::array> changed_;
};

}  // namespace treadle::mlx
