#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/integers.h"
#include "exec/executor.h"

namespace treadle::cpu {

constexpr size_t element_bytes(KvType type) { return type == KvType::bf16 ? 2 : 1; }

/// Rounds to the nearest, ties to even. FP8 is E4M3, and saturates at +-448. For BF16, `count` is a
/// multiple of 32.
void encode_kv(const float* x, int count, KvType type, std::byte* out);

/// A row of a step, at its true start.
struct KvRow {
  int start = 0;
  int count = 0;
  int first_token = 0;  ///< Among the step's.
  int write_from = 0;
  SlotId slot{};
  std::span<const PageId> pages;
  int drafts = 0;
};

/// Where one layer keeps its keys and values. Strides are in bytes.
struct KvStore {
  enum class Kind {
    pages,  ///< Named by the row's page table.
    rings,  ///< Each slot has one page, around which positions wrap.
    step,   ///< One page of the step's own tokens.
  };

  Kind kind = Kind::pages;
  std::byte* keys = nullptr;
  std::byte* values = nullptr;
  int page_size = 0;
  size_t page_stride = 0;
  size_t position_stride = 0;
  size_t head_stride = 0;

  /// From `keys` or `values` to one head of one position.
  size_t offset(const KvRow& row, int position, int head) const {
    const size_t base = head * head_stride;
    if (kind == Kind::step)
      return base + (row.first_token + position - row.start) * position_stride;
    const int page =
        kind == Kind::rings ? index_of(row.slot) : index_of(row.pages[position / page_size]);
    return base + page * page_stride + position % page_size * position_stride;
  }

  /// How many positions, from this one on, are `position_stride` apart.
  int run_length(const KvRow& row, int position) const {
    return kind == Kind::step ? row.start + row.count - position : page_size - position % page_size;
  }
};

}  // namespace treadle::cpu
