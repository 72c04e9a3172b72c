#pragma once

// What the attention kernels share in working through an item: all but its products.

#include "backend/cuda/kernels/kernel_names.h"
#include "backend/cuda/kernels/key_tiles.cuh"
#include "backend/cuda/kernels/softmax.cuh"
#include "backend/cuda/kernels/stamped.cuh"

namespace treadle::cuda {

/// Where a query is in the step's arrays.
struct QueryPlace {
  int token;
  int head;

  __device__ QueryPlace(const AttentionShape& shape, int first_token, int kv_head, unsigned query)
      : token(first_token + query / shape.group),
        head(kv_head * shape.group + query % shape.group) {}

  /// Indices past the item's last query repeat it.
  __device__ QueryPlace(const AttentionShape& shape, const AttentionItem& item, int kv_head,
                        int index)
      : QueryPlace(shape, item.first_token, kv_head,
                   item.first_query + min(index, item.queries - 1)) {}

  /// Its number among all of the step's queries.
  __device__ unsigned row(const AttentionShape& shape) const {
    return token * shape.kv_heads * shape.group + head;
  }

  __device__ const float* gates(const AttentionParams& p) const {
    return p.gates + int64_t{token} * p.gate_stride + head * p.shape.head_size;
  }
};

__device__ inline float* partial_result(const AttentionParams& p, int partial, int kv_head) {
  return p.partials +
         (int64_t{partial} * p.shape.kv_heads + kv_head) * partial_floats(p.shape.head_size);
}

/// The keys that an item's queries see between them, given where its row really starts.
struct KeyRange {
  int row_start;
  int first_position;
  int last_position;
  int first_key;
  int first_tile;
  int end_tile;  ///< May be no more than `first_tile`.
  /// Every query sees all the keys of this many tiles, from `first_open` on.
  int first_open;
  unsigned open_tiles;

  __device__ KeyRange(const AttentionParams& p, const AttentionItem& item, int start)
      : row_start(start),
        first_position(row_start + unsigned(item.first_query) / p.shape.group),
        last_position(row_start + unsigned(item.first_query + item.queries - 1) / p.shape.group),
        first_key(p.shape.window == 0 ? 0 : max(0, first_position - p.shape.window + 1)),
        first_tile(max(item.first_tile, first_key / kKeyTile)),
        end_tile(min(item.end_tile, last_position / kKeyTile + 1)),
        first_open(
            p.shape.window == 0 ? 0 : max(0, last_position - p.shape.window + kKeyTile) / kKeyTile),
        open_tiles(max(0, (first_position + 1) / kKeyTile - first_open)) {}

  template <int kWidth, int kWarps>
  __device__ TileLoader<kWidth, kWarps> loader(const KvView& cache, const int* table,
                                               int kv_head) const {
    return {cache, table, kv_head, first_key, last_position + 1, first_tile};
  }
};

/// The first tile of the partition after the one that holds `tile`, if there is one.
template <int kHeadSize>
__device__ inline int next_partition(int tile, int window) {
  return is_partitioned(window) ? partition_end(tile, kHeadSize) : INT_MAX;
}

/// Which of an item's queries a lane has, given the first of its warp's 16.
__device__ inline int lane_query(int first, int half) { return first + lane_id() / 4 + 8 * half; }

/// Hides the keys that a lane's two queries must not see.
class LaneMask {
 public:
  LaneMask() = default;
  __device__ LaneMask(const AttentionParams& p, const AttentionItem& item, const KeyRange& range,
                      int first)
      : first_open_(uniform(range.first_open)), open_tiles_(uniform(range.open_tiles)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryPlace place(p.shape, item, 0, lane_query(first, half));
      distances_[half] = range.row_start + place.token - item.first_token - lane_id() % 4 * 2;
    }
  }

  __device__ void apply(float (&scores)[32], int tile, int window) const {
    if (unsigned(tile - first_open_) < open_tiles_) return;
    const auto hide = [&](auto is_hidden) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if (is_hidden(i / 4 * 8 + i % 2, distances_[i / 2 % 2] - tile * kKeyTile)) {
          scores[i] = -INFINITY;
        }
      }
    };
    hide([](int key, int own) { return key > own; });
    if (tile < first_open_) hide([&](int key, int own) { return key <= own - window; });
  }

 private:
  int first_open_;
  unsigned open_tiles_;
  int distances_[2];  ///< From the lane's first key of tile 0.
};

/// Where the results of a lane's two queries go.
template <int kHeadSize>
class LaneOutput {
 public:
  __device__ LaneOutput(const AttentionParams& p, const AttentionItem& item, int kv_head, int first,
                        const float* sinks)
      : p_(p),
        item_(item),
        kv_head_(kv_head),
        first_(first),
        places_{{p.shape, item, kv_head, lane_query(first, 0)},
                {p.shape, item, kv_head, lane_query(first, 1)}},
        sinks_{load_sink(sinks, places_[0].head), load_sink(sinks, places_[1].head)} {}

  /// Writes kWidth dimensions of the output, or of the unfinished result if the item is a part.
  template <int kWidth>
  __device__ void store(float* values, const Normalizer (&normalizers)[2],
                        int first_dimension) const {
    const auto both = [](auto work) {
      work(0);
      work(1);
    };
    if (item_.partial >= 0) {
      return both([&](int half) {
        set_aside<kWidth>(values + 2 * half, normalizers[half], first_dimension, half);
      });
    }
    if (p_.gates != nullptr)
      both([&](int half) { gate<kWidth>(values + 2 * half, first_dimension, half); });
    both([&](int half) {
      finish<kWidth>(values + 2 * half, normalizers[half], first_dimension, half);
    });
  }

 private:
  __device__ bool is_real(int half) const { return lane_query(first_, half) < item_.queries; }

  template <int kWidth>
  __device__ void set_aside(const float* values, const Normalizer& normalizer, int first_dimension,
                            int half) const {
    auto* result = reinterpret_cast<float2*>(
        partial_result(p_, item_.partial + lane_query(first_, half), kv_head_));
    const bool real = is_real(half);
#pragma unroll
    for (int n = 0; n < kWidth / 8; ++n) {
      store_if(real, result + first_dimension / 2 + 4 * n + lane_id() % 4,
               float2{values[4 * n], values[4 * n + 1]});
    }
    store_if(real && first_dimension == 0 && lane_id() % 4 == 0, result + kHeadSize / 2,
             float2{normalizer.reference, normalizer.sum});
  }

  template <int kWidth>
  __device__ void gate(float* values, int first_dimension, int half) const {
    const float* gates = places_[half].gates(p_) + first_dimension + lane_id() % 4 * 2;
#pragma unroll
    for (int n = 0; n < kWidth / 8; ++n)
      apply_gates(values[4 * n], values[4 * n + 1], gates + 8 * n);
  }

  template <int kWidth>
  __device__ void finish(const float* values, const Normalizer& normalizer, int first_dimension,
                         int half) const {
    const QueryPlace& place = places_[half];
    const int quarter = lane_id() % 4;
    const bool real = is_real(half);
    const float factor = output_factor(normalizer, sinks_[half]);
    const auto pair = [&](int n) {
      return pack_bf16(values[4 * n] * factor, values[4 * n + 1] * factor);
    };
    const auto at = [&](int dimension) {
      return p_.output.at(place.token, place.head * kHeadSize | first_dimension | dimension);
    };
    if constexpr (kWidth < 32) {
#pragma unroll
      for (int n = 0; n < kWidth / 8; ++n) store_if(real, at(8 * n | 2 * quarter), pair(n));
    } else {
      uint4 pieces[kWidth / 32];
#pragma unroll
      for (int n = 0; n < kWidth / 8; n += 4) {
        pieces[n / 4] = transpose_in_quad({pair(n), pair(n + 1), pair(n + 2), pair(n + 3)});
      }
#pragma unroll
      for (int i = 0; i < kWidth / 32; ++i) {
        store_if(real, at(i % 2 * 32 | 8 * quarter) + int64_t{i / 2} * p_.output.slab_stride,
                 pieces[i]);
      }
    }
  }

  const AttentionParams& p_;
  const AttentionItem& item_;
  int kv_head_;
  int first_;
  QueryPlace places_[2];
  float sinks_[2];
};

inline const char* attention_name(const AttentionShape& shape) {
  return shape.window != 0 ? kernel_names::kSlidingAttention : kernel_names::kAttention;
}

void run_narrow_attention(Queue& queue, int items, const AttentionParams& params);
void run_wide_attention(Queue& queue, int items, const AttentionParams& params);
void run_wgmma_attention(Queue& queue, int items, const AttentionParams& params);

}  // namespace treadle::cuda
