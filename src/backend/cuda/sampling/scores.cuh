#pragma once

#include <cuda_runtime.h>

#include "exec/sampling/maths.h"

/// Ways to read a row's scores: one by its id, or a lane's share of a tile. Ids from `size` up
/// score -infinity.
namespace treadle::cuda {

inline constexpr unsigned kAllLanes = 0xffffffff;

/// Eight lanes read a tile together, four consecutive tokens at a time. So a warp has four tiles in
/// flight, and pays for their addresses and reductions once.
struct TileShare {
  static constexpr int kLanes = 8;
  static constexpr int kSize = sampling::kTile / kLanes;

  int tile;
  float scores[kSize];

  __device__ static int lane() { return threadIdx.x % kLanes; }
  __device__ static constexpr int offset(int i) { return i / 4 * 4 * kLanes + i % 4; }
  __device__ int first_id() const { return tile * sampling::kTile + 4 * lane(); }
  __device__ int id(int i) const { return first_id() + offset(i); }

  /// Returns a score such that the tokens from key `low` up are those with at least that score. The
  /// one tile in which `low` splits a tie has the losers cleared.
  __device__ float threshold(sampling::Key low) {
    const uint32_t last_tie = sampling::id_of(low);
    if (last_tie < first_id()) return sampling::score_of(low + (sampling::Key{1} << 32));
    const float score = sampling::score_of(low);
    if (last_tie / sampling::kTile == tile) {
      const int last_offset = last_tie - first_id();
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (scores[i] == score && offset(i) > last_offset) scores[i] = -sampling::kInfinity;
      }
    }
    return score;
  }
};

/// Combines in a fixed order over each group of `kLanes` lanes, and gives them all the same bits.
template <int kLanes, class T>
__device__ T reduce_lanes(T value, auto combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <int kLanes, class T>
__device__ T sum_lanes(T value) {
  return reduce_lanes<kLanes>(value, [](T a, T b) { return a + b; });
}

template <class T>
struct StoredScores {
  const T* data;
  int size;
  bool padded = false;  ///< Memory goes on to a multiple of four scores.

  __device__ float operator[](int id) const {
    return id < size ? static_cast<float>(data[id]) : -sampling::kInfinity;
  }

  __device__ void read(TileShare& share) const {
    const T* first = data + share.first_id();
    asm("" : "+l"(first));  // Or the compiler works out each address anew.
    __builtin_assume(__isGlobal(first));
    const int left = size - share.first_id();
    if (reinterpret_cast<uintptr_t>(data) % (4 * sizeof(T)) == 0 && (padded || size % 4 == 0)) {
#pragma unroll
      for (int i = 0; i < TileShare::kSize; i += 4) {
        const int at = TileShare::offset(i);
        read_four(first + at, at < left, &share.scores[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < TileShare::kSize; ++i) {
        const int at = TileShare::offset(i);
        share.scores[i] = static_cast<float>(at < left ? first[at] : T{});
      }
    }
    if (left > TileShare::offset(TileShare::kSize - 1)) return;
#pragma unroll
    for (int i = 0; i < TileShare::kSize; ++i) {
      if (TileShare::offset(i) >= left) share.scores[i] = -sampling::kInfinity;
    }
  }

  /// Each lane asks for a part.
  __device__ void prefetch(int tile) const {
    const int id = tile * sampling::kTile + TileShare::lane() * TileShare::kSize;
    if (id < size) asm volatile("prefetch.global.L2 [%0];" ::"l"(data + id));
  }

 private:
  __device__ static void read_four(const float* from, bool exists, float* to) {
    const auto four = exists ? *reinterpret_cast<const float4*>(from) : float4{};
    memcpy(to, &four, sizeof four);
  }
  __device__ static void read_four(const Bf16* from, bool exists, float* to) {
    const auto four = exists ? *reinterpret_cast<const uint2*>(from) : uint2{};
    const uint32_t widened[] = {four.x << 16, four.x & 0xffff0000, four.y << 16,
                                four.y & 0xffff0000};
    memcpy(to, widened, sizeof widened);
  }
};

using FloatScores = StoredScores<float>;

/// A target's probabilities less a draft's, if there is one.
struct ResidualScores {
  const float* target;
  const float* draft;
  int size;

  __device__ float operator[](int id) const {
    return FloatScores{target, size}[id] - (draft != nullptr && id < size ? draft[id] : 0);
  }

  __device__ void read(TileShare& share) const {
    FloatScores{target, size}.read(share);
    if (draft == nullptr) return;
    TileShare less{share.tile};
    FloatScores{draft, size}.read(less);
#pragma unroll
    for (int i = 0; i < TileShare::kSize; ++i) {
      if (share.id(i) < size) share.scores[i] -= less.scores[i];
    }
  }
};

}  // namespace treadle::cuda
