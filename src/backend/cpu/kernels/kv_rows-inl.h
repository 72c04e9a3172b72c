// How attention reads a partition's keys and values. It is compiled once for each SIMD target.

#if defined(TREADLE_CPU_KV_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TREADLE_CPU_KV_ROWS_INL_H
#undef TREADLE_CPU_KV_ROWS_INL_H
#else
#define TREADLE_CPU_KV_ROWS_INL_H
#endif

#include <bit>

#include "backend/cpu/kernels/attention_partition.h"
#include "backend/cpu/kernels/tiling-inl.h"

HWY_BEFORE_NAMESPACE();
namespace treadle::cpu::HWY_NAMESPACE {

inline constexpr int kPairWidth = 2 * kPanelWidth;

/// The keys of a partition that a group sees, within whole pairs of panels.
struct KeyRange {
  int base;  ///< The position at which the panels begin.
  int first;
  int end;

  KeyRange(const QueryGroup& group, int partition)
      : base(group.start_of(partition) / kPairWidth * kPairWidth),
        first(group.start_of(partition) - base),
        end(group.start_of(partition + 1) - base) {}

  int width() const { return round_up(end, kPairWidth); }
  int index(int position) const { return std::clamp(position - base, first, end); }
};

/// Fetches runs in eight streams and in even steps. Some processors drop most of a burst.
class Fetcher {
 public:
  Fetcher(std::span<const std::byte* const> runs, int run_bytes, int steps) {
    if (runs.empty()) {
      streams_.fill(reinterpret_cast<std::byte*>(this));
      return;
    }
    // Fewer runs are sliced, and then the last is repeated.
    const int slices_log = std::countr_zero(kPartitionRuns / std::bit_ceil(runs.size()));
    const int slice_bytes = run_bytes >> slices_log;
    for (size_t i = 0; i < kPartitionRuns; ++i) {
      const size_t run = i >> slices_log, slice = i - (run << slices_log);
      streams_[i] = runs[std::min(run, runs.size() - 1)] + slice * slice_bytes;
    }
    pace_ = ceil_div(slice_bytes * kPartitionRuns, steps);
  }

  /// Consecutive steps have consecutive turns.
  HWY_INLINE void step(size_t turn) {
    const std::byte*& stream = streams_[turn % kPartitionRuns];
    __builtin_prefetch(stream, 0, 2);
    stream += pace_;
  }

 private:
  std::array<const std::byte*, kPartitionRuns> streams_;
  ptrdiff_t pace_ = 0;
};

/// Where each key and value of a range is. Those that pad it repeat one inside it.
struct Rows {
  const std::byte* keys[kPartitionKeys];
  const std::byte* values[kPartitionKeys];

  Rows(const Attention& attention, const QueryGroup& group, KeyRange range) {
    const KvRow& row = *group.row;
    for (int i = range.first; i < range.end;) {
      const int position = range.base + i;
      const KvStore store = position < row.start ? attention.earlier : attention.own;
      const int store_end = position < row.start ? row.start - range.base : range.end;
      const int end = std::min({range.end, store_end, i + store.run_length(row, position)});
      size_t offset = store.offset(row, position, group.kv_head);
      for (; i < end; ++i, offset += store.position_stride) {
        keys[i] = store.keys + offset;
        values[i] = store.values + offset;
      }
    }
    pad(range);
  }

  void pad(KeyRange range) {
    for (const std::byte** rows : {keys, values}) {
      std::fill(rows, rows + range.first, rows[range.first]);
      std::fill(rows + range.end, rows + range.width(), rows[range.end - 1]);
    }
  }

  /// Loads every line, run beside run, which is how memory delivers them fastest.
  void touch(KeyRange range, int row_bytes) const {
    const int width = range.width();
    for (const std::byte* const* rows : {keys, values}) {
      for (int first = 0; first < kRunKeys; ++first) {
        for (int at = 0; at < row_bytes; at += kCacheLine) {
          for (int i = first; i < width; i += kRunKeys) {
            [[maybe_unused]] const std::byte loaded =
                *static_cast<const volatile std::byte*>(rows[i] + at);
          }
        }
      }
    }
  }

  /// Points the rows, which are FP8, to BF16 copies in `scratch`.
  void widen(KeyRange range, int head_size, float* scratch) {
    const hn::Rebind<uint16_t, Floats> narrow;
    auto* out = reinterpret_cast<uint16_t*>(scratch);
    for (const std::byte** rows : {keys, values}) {
      for (int i = range.first; i < range.end; ++i) {
        const auto* stored = reinterpret_cast<const int8_t*>(rows[i]);
        rows[i] = reinterpret_cast<std::byte*>(out);
        for (int at = 0; at < head_size; at += kLanes, out += kLanes) {
          const auto value = hn::Mul(shrunk_fp8(stored + at), hn::Set(Floats(), kFp8Factor));
          hn::StoreU(hn::TruncateTo(narrow, hn::ShiftRight<16>(hn::BitCast(Words(), value))),
                     narrow, out);
        }
      }
    }
    pad(range);
  }
};

/// Sixteen bytes from every fourth key.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_blocks(Tag words, const std::byte* const* keys, ptrdiff_t offset) {
  if constexpr (Tag().MaxBytes() == 16) {
    return hn::LoadU(words, reinterpret_cast<const uint32_t*>(keys[0] + offset));
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(words, load_blocks(half, keys + hn::Lanes(half), offset),
                       load_blocks(half, keys, offset));
  }
}

/// Steps of a fetcher for each sixteen bytes of a vector's worth of keys.
inline constexpr int kTransposeSteps = kLanes / 4;

/// Transposes a vector's worth of keys into neighbouring outputs of a BF16 panel.
HWY_INLINE void transpose_keys(const std::byte* const* rows, int head_size, float* panel,
                               Fetcher& fetcher) {
  const std::byte* keys[kLanes];  // A copy, which no store can change, stays in registers.
  HWY_UNROLL(16)
  for (int i = 0; i < kLanes; ++i) keys[i] = rows[i];
  const hn::Repartition<uint64_t, Floats> doubles;
  const auto store_two = [&](auto ab, auto cd) HWY_ATTR {
    const auto left = hn::BitCast(doubles, ab), right = hn::BitCast(doubles, cd);
    hn::StoreU(hn::BitCast(Floats(), hn::InterleaveLower(doubles, left, right)), Floats(), panel);
    hn::StoreU(hn::BitCast(Floats(), hn::InterleaveUpper(doubles, left, right)), Floats(),
               panel + kPanelWidth);
    panel += kPairWidth;
  };
  for (ptrdiff_t offset = 0; offset < 2 * head_size; offset += 16) {
    const auto a = load_blocks(Words(), keys, offset), b = load_blocks(Words(), keys + 1, offset);
    const auto c = load_blocks(Words(), keys + 2, offset),
               d = load_blocks(Words(), keys + 3, offset);
    HWY_UNROLL(4)
    for (int line = 0; line < kTransposeSteps; ++line)
      fetcher.step(offset / 16 * kTransposeSteps + line);
    store_two(hn::InterleaveLower(Words(), a, b), hn::InterleaveLower(Words(), c, d));
    store_two(hn::InterleaveUpper(Words(), a, b), hn::InterleaveUpper(Words(), c, d));
  }
}

/// Lays kPairWidth keys out as a pair of BF16 panels, with a step of the fetcher for each line.
inline HWY_NOINLINE void transpose_pair(const std::byte* const* keys, int head_size, float* panels,
                                        Fetcher& fetcher) {
  for (int i = 0; i < kPairWidth; i += kLanes) {
    float* const panel = panels + i / kPanelWidth * (kPanelWidth * head_size / 2);
    transpose_keys(keys + i, head_size, panel + i % kPanelWidth, fetcher);
  }
}

/// The same for kPairWidth dimensions of the values. In those panels the keys are the inputs.
inline HWY_NOINLINE void interleave_pair(const std::byte* const* values, ptrdiff_t keys,
                                         ptrdiff_t first, float* panels, Fetcher& fetcher) {
  const hn::Rebind<uint16_t, Floats> narrow;
  for (ptrdiff_t key = 0; key < keys; key += 2) {
    const auto* const even = reinterpret_cast<const uint16_t*>(values[key]) + first;
    const auto* const odd = reinterpret_cast<const uint16_t*>(values[key + 1]) + first;
    fetcher.step(key);
    fetcher.step(key + 1);
    HWY_UNROLL(8)
    for (int at = 0; at < kPairWidth; at += kLanes) {
      const auto low = hn::PromoteTo(Words(), hn::LoadU(narrow, even + at));
      const auto high = hn::ShiftLeft<16>(hn::PromoteTo(Words(), hn::LoadU(narrow, odd + at)));
      float* const line = panels + (at / kPanelWidth * keys + key) * (kPanelWidth / 2);
      hn::StoreU(hn::BitCast(Floats(), hn::Or(low, high)), Floats(), line + at % kPanelWidth);
    }
  }
}

}  // namespace treadle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
