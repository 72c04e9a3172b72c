#include "backend/cpu/kernels/attention_partition.h"

#include <limits>
#include <numbers>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/attention_partition.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/kv_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace treadle::cpu::HWY_NAMESPACE {
namespace {

constexpr Floats kFloats;
constexpr float kLowest = std::numeric_limits<float>::lowest();

/// Adds up the values, straight from their rows and in order, by each query's weights.
struct ValueSums {
  KeyRange range;
  const std::byte* const* values;
  const float* weights;  ///< [queries, kPartitionKeys]
  int head_size;
  float* sums;
  Fetcher* fetcher;

  static constexpr int kTileQueries = kRegisters == 16 ? 6 : 8;

  /// A load gives a vector of even dimensions and one of odd. Heads are multiples of 32 wide.
  static constexpr int loads(int queries) {
    return kLanes < 16 && 4 * (queries + 1) <= kRegisters ? 2 : 1;
  }

  static int fetcher_steps(int queries, int keys, int head_size) {
    const int tiles = ceil_div(queries, kTileQueries);
    return tiles * keys * head_size / (2 * kLanes * loads(queries / tiles));
  }

  /// Registers hold the fewer of the weights and the values.
  template <int Count, int Vectors>
  static HWY_INLINE void add(const float* weights, const uint32_t* row,
                             hn::Vec<Floats> (&sums)[Count][Vectors]) {
    const auto weight = [&](int q)
                            HWY_ATTR { return hn::Set(kFloats, weights[q * kPartitionKeys]); };
    const auto value = [&](int v) HWY_ATTR {
      const auto pairs = hn::LoadU(Words(), row + v / 2 * kLanes);
      return v % 2 ? upper_bf16(pairs) : lower_bf16(pairs);
    };
    constexpr bool kHoldsWeights = Count < Vectors;
    constexpr int kHeld = std::min(Count, Vectors), kPassing = std::max(Count, Vectors);
    hn::Vec<Floats> held[kHeld];
    HWY_UNROLL(4)
    for (int i = 0; i < kHeld; ++i) held[i] = kHoldsWeights ? weight(i) : value(i);
    HWY_UNROLL(8)
    for (int j = 0; j < kPassing; ++j) {
      const auto passing = kHoldsWeights ? value(j) : weight(j);
      HWY_UNROLL(4)
      for (int i = 0; i < kHeld; ++i) {
        auto& sum = kHoldsWeights ? sums[i][j] : sums[j][i];
        sum = in_register(hn::MulAdd(held[i], passing, sum));
      }
      if (kHoldsWeights) HWY_FENCE;  // Load the pairs again: there is no register to keep them in.
    }
  }

  template <int Count>
  static HWY_NOINLINE void multiply(const ValueSums& work, TilePlace place) {
    constexpr int kVectors = 2 * loads(Count);
    const float* const weights = work.weights + place.first_token * kPartitionKeys;
    const std::byte* const* const values = work.values;
    const ptrdiff_t end = work.range.end;
    Fetcher& fetcher = *work.fetcher;
    for (ptrdiff_t at = 0; at < work.head_size; at += kVectors * kLanes) {
      hn::Vec<Floats> sums[Count][kVectors];
      HWY_UNROLL(32)
      for (int i = 0; i < Count * kVectors; ++i)
        sums[i / kVectors][i % kVectors] = hn::Zero(kFloats);
      for (ptrdiff_t key = work.range.first; key < end; ++key) {
        fetcher.step(key);
        add(weights + key, reinterpret_cast<const uint32_t*>(values[key] + 2 * at), sums);
      }
      HWY_UNROLL(16)
      for (int i = 0; i < Count * kVectors; i += 2) {
        const int q = i / kVectors, v = i % kVectors;
        float* const out = work.sums + (place.first_token + q) * work.head_size + at + v * kLanes;
        hn::StoreInterleaved2(sums[q][v], sums[q][v + 1], kFloats, out);
      }
    }
  }
};

/// 2^x to float32's precision, for x <= 0, which takes under half of hn::Exp2's work. Results too
/// small to matter are zero, since subnormal products are slow.
HWY_INLINE hn::Vec<Floats> fade(hn::Vec<Floats> x) {
  const auto least = hn::Set(kFloats, -86), shifter = hn::Set(kFloats, 0x1.8p23f);
  const auto shifted = hn::Add(x, shifter);  // Its low bits are the nearest integer.
  const auto rest = hn::Sub(x, hn::Sub(shifted, shifter));
  auto power = hn::Set(kFloats, 0.00132647272f);
  HWY_UNROLL(5)
  for (const float term : {0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.0f}) {
    power = hn::MulAdd(power, rest, hn::Set(kFloats, term));
  }
  const auto bits =
      hn::Add(hn::BitCast(Words(), power), hn::ShiftLeft<23>(hn::BitCast(Words(), shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, least), hn::BitCast(kFloats, bits));
}

/// Turns each query's products into weights. Those of keys that it does not see become exact zeros,
/// and each key has a lane that its position fixes, so the other queries change no bit.
void weigh(const Queries& queries, KeyRange range, float* scores, Partials partials) {
  const int width = range.width();
  const float scale = queries.attention->scale * std::numbers::log2e_v<float>;
  for (int query = 0; query < queries.group->count; ++query, scores += kPartitionKeys) {
    const int position = queries.positions[query];
    const int first = range.index(queries.attention->first_key(position));
    const int end = range.index(position + 1);
    if (first == end) {
      std::fill_n(scores, width, 0.0f);
      partials.peaks[query] = partials.totals[query] = 0;
      continue;
    }
    std::fill(scores, scores + first, kLowest);
    std::fill(scores + end, scores + width, kLowest);
    auto peaks = hn::Set(kFloats, kLowest);
    for (int i = 0; i < width; i += 2 * kLanes) {
      peaks = hn::Max(
          peaks, hn::Max(hn::LoadU(kFloats, scores + i), hn::LoadU(kFloats, scores + i + kLanes)));
    }
    const auto highest = hn::MaxOfLanes(kFloats, peaks);
    auto totals = hn::Zero(kFloats);
    for (int i = 0; i < width; i += kLanes) {
      const auto power =
          hn::Mul(hn::Sub(hn::LoadU(kFloats, scores + i), highest), hn::Set(kFloats, scale));
      const auto weight = fade(power);
      hn::StoreU(weight, kFloats, scores + i);
      totals = hn::Add(totals, weight);
    }
    partials.peaks[query] = hn::GetLane(highest) * scale;
    partials.totals[query] = hn::ReduceSum(kFloats, totals);
  }
}

/// A partition's products, a pair of panels at a time so that those stay in L1.
class Products {
 public:
  Products(const Queries& queries, const Partition& partition, float* scratch)
      : queries_(queries),
        ahead_(partition.ahead),
        kernel_(queries.attention->bf16_kernel),
        count_(queries.group->count),
        size_(queries.attention->head_size),
        row_bytes_(size_ * static_cast<int>(element_bytes(queries.attention->kv_type))),
        range_(*queries.group, partition.index),
        rows_(*queries.attention, *queries.group, range_),
        scores_(scratch),
        rounded_(scratch + PartitionScratch{size_}.rounded()),
        panels_(scratch + PartitionScratch{size_}.panels()) {
    if (!partition.fetched) rows_.touch(range_, row_bytes_);
    if (queries.attention->kv_type == KvType::fp8) {
      rows_.widen(range_, size_, scratch + PartitionScratch{size_}.widened());
    }
  }

  void run(Partials partials) {
    score();
    weigh(queries_, range_, scores_, partials);
    kernel_ ? add_by_rounded_weights(partials.sums) : add_by_weights(partials.sums);
  }

 private:
  Fetcher fetcher(const auto& runs, int steps) const {
    return {std::span(runs).first(ahead_.count), kRunKeys * row_bytes_, steps};
  }
  int lines() const { return range_.width() * size_ * static_cast<int>(sizeof(Bf16)) / kCacheLine; }

  PanelPair panels(int depth) const {
    const auto* const first = reinterpret_cast<const std::byte*>(panels_);
    return {first, first + value_bytes(PanelFormat::bf16, depth)};
  }

  void multiply_rounded(const RoundedInputs& inputs, float* sums, int stride) const {
    kernel_->multiply(
        {{PanelFormat::bf16}, panels(inputs.depth), 1, inputs, 0, count_, sums, stride, true});
  }

  void score() {
    Fetcher next_keys = fetcher(ahead_.keys, lines());
    for (int first = 0; first < range_.width(); first += kPairWidth) {
      transpose_pair(rows_.keys + first, size_, panels_, next_keys);
      if (kernel_) {
        multiply_rounded(queries_.rounded, scores_ + first, kPartitionKeys);
        continue;
      }
      // Transposing is too quick for all its fetches to be taken, so they are made again.
      const size_t run = first / kRunKeys;
      const PanelPair again =
          run < ahead_.count
              ? PanelPair{ahead_.keys[run], ahead_.keys[std::min(run + 1, ahead_.count - 1)]}
              : PanelPair{};
      multiply_panels(FloatProduct{.layout = {PanelFormat::bf16},
                                   .panels = panels(size_),
                                   .depth = size_,
                                   .inputs = std::span(queries_.inputs).first(count_),
                                   .sums = {scores_ + first, scores_ + first + kPanelWidth},
                                   .sums_stride = kPartitionKeys,
                                   .next = again});
    }
  }

  void add_by_weights(float* sums) const {
    const int steps = ValueSums::fetcher_steps(count_, range_.end - range_.first, size_);
    Fetcher next_values = fetcher(ahead_.values, steps);
    multiply_tiles<ValueSums, ValueSums::kTileQueries>(
        count_, ValueSums{range_, rows_.values, scores_, size_, sums, &next_values});
  }

  void add_by_rounded_weights(float* sums) const {
    const RoundedInputs weights{PanelFormat::bf16, count_, range_.width(), 1,
                                reinterpret_cast<std::byte*>(rounded_)};
    for (int query = 0; query < count_; ++query) {
      kernel_->round(scores_ + query * kPartitionKeys, query, weights);
    }
    Fetcher next_values = fetcher(ahead_.values, lines());
    for (int first = 0; first < size_; first += kPairWidth) {
      interleave_pair(rows_.values, range_.width(), first, panels_, next_values);
      multiply_rounded(weights, sums + first, size_);
    }
  }

  const Queries& queries_;
  const RunsAhead& ahead_;
  const RoundedKernel* kernel_;
  int count_, size_, row_bytes_;
  KeyRange range_;
  Rows rows_;
  float* scores_;  ///< [queries, kPartitionKeys]
  float *rounded_, *panels_;
};

void attend_partition(const Queries& queries, const Partition& partition, float* scratch,
                      Partials partials) {
  Products(queries, partition, scratch).run(partials);
}

void merge_partials(Partials partials, int count, int head_size, Partials merged) {
  HWY_ALIGN float shrinks[kGroupQueries];
  for (int i = 0; i < count; i += kLanes) {
    const auto gap =
        hn::AbsDiff(hn::LoadU(kFloats, partials.peaks + i), hn::LoadU(kFloats, merged.peaks + i));
    hn::Store(fade(hn::Neg(gap)), kFloats, shrinks + i);
  }
  for (int query = 0; query < count; ++query) {
    if (partials.totals[query] == 0) continue;
    const float factors[] = {1, shrinks[query]};
    const bool higher = partials.peaks[query] > merged.peaks[query];
    const float kept = factors[higher], added = factors[!higher];
    merged.peaks[query] = std::max(merged.peaks[query], partials.peaks[query]);
    merged.totals[query] = merged.totals[query] * kept + partials.totals[query] * added;
    for (int i = query * head_size; i < (query + 1) * head_size; i += kLanes) {
      const auto old = hn::Mul(hn::LoadU(kFloats, merged.sums + i), hn::Set(kFloats, kept));
      hn::StoreU(hn::MulAdd(hn::LoadU(kFloats, partials.sums + i), hn::Set(kFloats, added), old),
                 kFloats, merged.sums + i);
    }
  }
}

}  // namespace
}  // namespace treadle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace treadle::cpu {

HWY_EXPORT(attend_partition);
HWY_EXPORT(merge_partials);

void attend_partition(const Queries& queries, const Partition& partition, float* scratch,
                      Partials partials) {
  HWY_DYNAMIC_DISPATCH(attend_partition)(queries, partition, scratch, partials);
}
void merge_partials(Partials partials, int count, int head_size, Partials merged) {
  HWY_DYNAMIC_DISPATCH(merge_partials)(partials, count, head_size, merged);
}

}  // namespace treadle::cpu
#endif
