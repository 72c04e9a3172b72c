#pragma once

// A tile's keys or values in shared memory, up to 128 dimensions at a time: [slab, key, 64] BF16
// with the swizzle of a Panel.

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/ptx.cuh"

namespace treadle::cuda {

inline constexpr int kKeySlabBytes = kKeyTile * kSlabRowBytes;

template <int kWidth>
inline constexpr int kKeyTileBytes = kKeyTile * kWidth * sizeof(Bf16);

/// Of one key's `piece`-th 16 bytes.
__device__ inline uint32_t piece_offset(int key, int piece) {
  return (piece >> 3) * kKeySlabBytes + key * kSlabRowBytes + ((piece ^ key) & 7) * 16;
}

/// Brings kWidth dimensions of one head's tiles from the cache. Each of kWarps warps takes one run
/// of keys, which lies within a page.
template <int kWidth, int kWarps>
class TileLoader {
 public:
  /// Keys outside [begin, end) may hold anything, and become zeros. Tiles are asked for in order.
  __device__ TileLoader(const KvView& cache, const int* table, int head, int begin, int end,
                        int first_tile)
      : cache_(cache), table_(table), head_(head), begin_(begin), end_(end) {
    look_up(first_tile);
  }

  /// Copies the keys, or the values, from a dimension on.
  __device__ void start(uint32_t target, int tile, bool values, int first_dimension) {
    const int64_t side = values ? cache_.value_offset : 0;
    start_sides<1>(target, tile, side + first_dimension * (cache_.fp8 ? 1 : 2));
  }

  /// Copies the keys, and after them the values.
  __device__ void start_both(uint32_t target, int tile) { start_sides<2>(target, tile, 0); }

  /// Brings two tiles, which must be whole pages, into the L2 cache. Their last keys need not be
  /// written yet.
  __device__ void prefetch(int first_tile, int end_tile) const {
    const int tile = first_tile + threadIdx.x / 2;
    if (threadIdx.x >= 4 || tile >= end_tile) return;
    prefetch_bulk(cache_.key(table_[tile], head_, 0) + threadIdx.x % 2 * cache_.value_offset,
                  cache_.head_stride);
  }

  /// Follows the wait for this thread's copies. FP8 lands in the first half of each piece, and the
  /// thread that copied it widens it in place.
  __device__ static void finish(const KvView& cache, uint32_t target) {
    if (!cache.fp8) return;
#pragma unroll 1
    for (int slab = 0; slab < kSlabs; ++slab, target += kKeySlabBytes) {
      uint2 bytes[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        bytes[pass] = load_shared_pair(target + offset(pass));
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const auto [low, high] = bytes[pass];
        store_shared(target + offset(pass), {widen(low, 0x1404), widen(low, 0x3424),
                                             widen(high, 0x1404), widen(high, 0x3424)});
      }
    }
  }

 private:
  // In a pass, a warp copies each slab of four keys.
  static constexpr int kSlabs = kWidth / kSlabColumns;
  static constexpr int kRunKeys = kKeyTile / kWarps;
  static constexpr int kPasses = kRunKeys / 4;
  static_assert(kRunKeys == 8 || kRunKeys == 16);

  __device__ static int piece() { return threadIdx.x % 8; }
  __device__ static int run_start() { return threadIdx.x / 32 % kWarps * kRunKeys; }
  __device__ static int first_key() { return run_start() + lane_id() / 8; }
  __device__ static uint32_t offset(int pass) {
    return (piece_offset(first_key(), piece()) ^ pass % 2 * 64) + 4 * pass * kSlabRowBytes;
  }

  /// Two E4M3 bytes, moved to a BF16's sign and lowest exponents, are 2^120 times too small.
  __device__ static uint32_t widen(uint32_t bytes, int selector) {
    const uint32_t high = __byte_perm(bytes, 0, selector);
    return multiply_bf16((high & 0x80008000) | (high >> 4 & 0x07f007f0),
                         __float2bfloat162_rn(0x1p120f));
  }

  /// A read waits for every copy started before it, even if it hits the cache. So each lane looks
  /// up the page of one of the next 32 tiles.
  __device__ void look_up(int tile) {
    const int run = (tile + lane_id()) * kKeyTile + run_start();
    page_ = table_[min(max(run, begin_), end_ - 1) >> cache_.page_shift];
    first_known_ = tile;
  }

  template <int kSides>
  __device__ void start_sides(uint32_t target, int tile, int64_t skipped) {
    if (tile - first_known_ >= 32) look_up(tile);
    const int page = __shfl_sync(kAllLanes, page_, tile - first_known_);
    const int first = tile * kKeyTile + first_key();
    const std::byte* from =
        cache_.key(page, head_, first & ((1 << cache_.page_shift) - 1)) + skipped;
    cache_.fp8 ? copy<kSides, 8>(target, from, first) : copy<kSides, 16>(target, from, first);
  }

  template <int kSides, int kBytes>
  __device__ void copy(uint32_t target, const std::byte* from, int first) const {
    from += piece() * kBytes;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool real = unsigned(first + 4 * pass - begin_) < unsigned(end_ - begin_);
      const std::byte* key = from + int64_t{cache_.position_stride} * (4 * pass);
#pragma unroll
      for (int i = 0; i < kSides * kSlabs; ++i) {
        copy_async<kBytes>(target + offset(pass) + i * kKeySlabBytes,
                           key + i / kSlabs * cache_.value_offset + i % kSlabs * 8 * kBytes, real);
      }
    }
  }

  const KvView& cache_;
  const int* table_;
  int head_;
  int begin_;
  int end_;
  int first_known_;
  int page_;
};

}  // namespace treadle::cuda
