#pragma once

#include "backend/cuda/sampling/scores.cuh"
#include "backend/cuda/sampling/team.cuh"
#include "base/integers.h"
#include "exec/sampling/draw.h"
#include "treadle/sampling.h"

namespace treadle::cuda {

/// A block's shared memory for one row.
struct RowMemory {
  static constexpr int kMaxTiles = SamplingPlan::kMaxVocabulary / sampling::kTile;

  // Tile t is looked after by thread t % kRowThreads.
  float bests[kMaxTiles];
  sampling::Extent in_play[kMaxTiles];
  uint16_t to_read[kMaxTiles];
  sampling::Key unsorted[sampling::kListSize];
  sampling::Key sorted[sampling::kListSize];
  float sorted_weights[sampling::kListSize];
  float sorted_masses[sampling::kListSize];  // Up to and including each key.
  // Reductions alternate between the halves, so that each needs only one barrier.
  uint64_t partials[2][kRowThreads / 32];
  // These only grow, so that nothing has to wait for them to be reset.
  int tiles_queued;
  int keys_listed;
};

/// The `Row` of exec/sampling/draw.h and output.h. Every thread of the team makes every call, and
/// all get the same answers.
template <class Scores>
class ScoreRow {
  using Key = sampling::Key;
  using Extent = sampling::Extent;
  using Noise = sampling::Noise;
  static constexpr int kTile = sampling::kTile;
  static constexpr int kWarps = kRowThreads / 32;
  static_assert(sampling::kListSize <= kRowThreads && kTile <= kRowThreads);

  struct Unchanged {
    __device__ float operator()(float weight, int) const { return weight; }
  };

 public:
  /// `summaries` may cover more tokens than `scores` does. Those only add to `total`.
  __device__ ScoreRow(const Scores& scores, const sampling::Weigher& weigher,
                      const sampling::TileSummary* summaries, int tiles, Team team,
                      RowMemory& memory)
      : scores_(scores), tiles_(tiles), team_(team), memory_(memory), low_(weigher.lowest()) {
    if (threadIdx.x == 0) memory.tiles_queued = memory.keys_listed = 0;
    Key ceiling = sampling::kNoKey;
    // Two at a time, so that most vocabularies wait for memory once.
#pragma unroll 1
    for (int first = threadIdx.x; first < tiles; first += 2 * kRowThreads) {
      const int both[] = {first, first + kRowThreads < tiles ? first + kRowThreads : first};
      const sampling::TileSummary read[] = {summaries[both[0]], summaries[both[1]]};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        memory.bests[both[i]] = read[i].best;
        memory.in_play[both[i]] = {kTile, read[i].mass};
        ceiling = sampling::higher(ceiling, sampling::tile_ceiling(read[i].best, both[i]));
      }
    }
    ceiling_ = block_max(ceiling);
    weigher_ = weigher.relative_to(best_score());
    float sum = 0;
    for_my_tiles([&](int tile) {
      float& mass = memory.in_play[tile].mass;
      mass = sampling::TileSummary{memory.bests[tile], mass}.mass_by(weigher_);
      sum += mass;
    });
    total_ = block_sum({0, sum}).mass;
  }

  __device__ sampling::Weigher weigher() const { return weigher_; }
  __device__ float best_score() const { return sampling::score_of(ceiling_); }
  __device__ float total() const { return total_; }
  __device__ float score(int id) const { return scores_[id]; }

  __device__ Key best() {
    const int id = sampling::id_of(ceiling_) + threadIdx.x;
    return block_max(threadIdx.x < kTile ? sampling::make_key(score(id), id) : sampling::kNoKey);
  }

  /// Bisects for a key that somewhat more than `count` threads each have a tile above.
  __device__ Key under_best(int count) {
    const int whole_tiles = scores_.size / kTile;
    if (count > whole_tiles) return sampling::kNoKey;
    Key floor = sampling::kNoKey;
    for_my_tiles([&](int tile) {
      if (tile >= whole_tiles) return;
      floor = sampling::higher(floor, sampling::tile_floor(memory_.bests[tile], tile));
    });
    Key low = sampling::kNoKey;
    for (Key high = ceiling_;;) {
      const Key middle = low + (high - low) / 2;
      const int above = __syncthreads_count(floor >= middle);
      if (above >= count && above <= count + count / 4) return middle;
      (above < count ? high : low) = middle;
    }
  }

  __device__ int list(Key low, Key high) {
    const float low_score = sampling::score_of(low);
    visit_tiles(low, Team(false), [&](const TileShare& share) {
      uint32_t likely = 0;
#pragma unroll
      for (int i = 0; i < TileShare::kSize; ++i) {
        if (share.scores[i] >= low_score) likely |= 1U << i;
      }
      for (; likely != 0; likely &= likely - 1) {
        const int id = share.id(__ffs(likely) - 1);
        const Key key = sampling::make_key(score(id), id);
        if (key < low || key >= high) continue;
        const int place = atomicAdd(&memory_.keys_listed, 1) - keys_listed_;
        if (place >= sampling::kListSize) break;
        memory_.unsorted[place] = key;
      }
    });
    const int size = memory_.keys_listed - keys_listed_;
    keys_listed_ += size;
    sort_list(size <= sampling::kListSize ? size : 0);
    return size;
  }
  __device__ Key listed(int i) const { return memory_.sorted[i]; }
  __device__ float listed_mass(int count) const { return memory_.sorted_masses[count - 1]; }

  __device__ Key race_listed(int count, const Noise& noise) {
    Key entry = sampling::kNoKey;
    if (threadIdx.x < count) {
      entry = sampling::race_entry(memory_.sorted_weights[threadIdx.x], noise,
                                   sampling::id_of(listed(threadIdx.x)));
    }
    return winner(entry);
  }

  template <class Reweigh = Unchanged>
  __device__ Extent keep(Key low, Reweigh reweigh = {}) {
    low_ = low;
    visit_tiles(low, team_, [&](TileShare& share) {
      const float threshold = share.threshold(low);
      float count = 0;  // Floats add at twice the rate of integers.
      float mass = 0;
#pragma unroll
      for (int i = 0; i < TileShare::kSize; ++i) {
        const float score = share.scores[i];
        const float weight = weigher_.probabilities ? score : weigher_(score);
        if (score < threshold) continue;
        count += 1;
        mass += reweigh(weight, share.id(i));
      }
      const Extent extent{static_cast<int>(sum_lanes<TileShare::kLanes>(count)),
                          sum_lanes<TileShare::kLanes>(mass)};
      if (share.tile < tiles_ && TileShare::lane() < team_.size()) {
        team_.in_block(TileShare::lane(), memory_.in_play[share.tile]) = extent;
      }
    });
    return bound(low);
  }

  __device__ Extent bound(Key low) {
    Extent sum{};
    for_my_tiles([&](int tile) {
      const Extent extent = memory_.in_play[tile];
      if (reaches(tile, low)) sum = {sum.count + extent.count, sum.mass + extent.mass};
    });
    return block_sum(sum);
  }

  template <class Reweigh = Unchanged>
  __device__ Key race(const Noise& noise, Reweigh reweigh = {}) {
    Key entry = sampling::kNoKey;
    for_my_tiles([&](int tile) {
      const float mass = memory_.in_play[tile].mass;
      entry = sampling::higher(entry, sampling::race_entry(mass, noise.of_tiles(), tile));
    });
    const int id = sampling::id_of(block_max(entry)) * kTile + threadIdx.x;
    entry = sampling::kNoKey;
    if (threadIdx.x < kTile) {
      const float mine = score(id);
      const bool in_play = sampling::make_key(mine, id) >= low_;
      entry = sampling::race_entry(in_play ? reweigh(weigher_(mine), id) : 0, noise, id);
    }
    return winner(entry);
  }

  __device__ void store(Key low, float mass, float* out, int size) {
    for (int tile = threadIdx.x / 32; tile * kTile < size; tile += kWarps) {
      if (!team_.is_mine(tile / kWarps) || (tile < tiles_ && reaches(tile, low))) continue;
      for (int id = tile * kTile + lane(); id < min(size, (tile + 1) * kTile); id += 32)
        out[id] = 0;
    }
    const float scale = 1 / mass;
    visit_tiles(low, team_, [&](TileShare& share) {
      const float threshold = share.threshold(low);
#pragma unroll
      for (int i = 0; i < TileShare::kSize; ++i) {
        const bool kept = share.scores[i] >= threshold;
        if (share.id(i) < size) out[share.id(i)] = kept ? weigher_(share.scores[i]) * scale : 0;
      }
    });
  }

  __device__ Key race_residual(Key low, float mass, const float* draft, const Noise& noise) {
    const auto residual = [scale = 1 / mass, draft](float weight, int id) {
      return sampling::Weigher{.probabilities = true}(weight * scale - draft[id]);
    };
    const float left = keep(low, residual).mass;
    return left > 0 && left < sampling::kInfinity ? race(noise, residual) : sampling::kNoKey;
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }

  __device__ bool reaches(int tile, Key low) const {
    return sampling::tile_ceiling(memory_.bests[tile], tile) >= low;
  }

  __device__ void for_my_tiles(auto visit) const {
#pragma unroll 1
    for (int tile = threadIdx.x; tile < tiles_; tile += kRowThreads) visit(tile);
  }

  /// Has some lanes of `team` visit each tile that reaches `low`, and takes the other tiles out of
  /// play. Lanes left over visit a tile past every vocabulary. Begins and ends with a barrier.
  __device__ void visit_tiles(Key low, Team team, auto visit) {
    constexpr int kAtOnce = kRowThreads / TileShare::kLanes;
    for_my_tiles([&](int tile) {
      if (!reaches(tile, low)) {
        memory_.in_play[tile] = {};
      } else if (team.is_mine(tile)) {
        memory_.to_read[atomicAdd(&memory_.tiles_queued, 1) - tiles_queued_] = tile;
      }
    });
    team.sync();
    const int count = memory_.tiles_queued - tiles_queued_;
    tiles_queued_ += count;
#pragma unroll 1
    for (int next = threadIdx.x / TileShare::kLanes; __any_sync(kAllLanes, next < count);
         next += kAtOnce) {
      TileShare share;
      share.tile = next < count ? memory_.to_read[next] : RowMemory::kMaxTiles;
      scores_.read(share);
      if (next + kAtOnce < count) scores_.prefetch(memory_.to_read[next + kAtOnce]);
      visit(share);
    }
    team.sync();
  }

  /// Each key is placed by counting the higher ones.
  __device__ void sort_list(int size) {
    if (threadIdx.x < size) {
      const Key key = memory_.unsorted[threadIdx.x];
      int rank = 0;
#pragma unroll 8
      for (int i = 0; i < size; ++i) rank += memory_.unsorted[i] > key;
      memory_.sorted[rank] = key;
      memory_.sorted_weights[rank] = weigher_(sampling::score_of(key));
    }
    __syncthreads();
    if (threadIdx.x < size) {
      float mass = 0;
#pragma unroll 8
      for (int i = 0; i < size; ++i) {
        const float weight = memory_.sorted_weights[i];
        if (i <= threadIdx.x) mass += weight;
      }
      memory_.sorted_masses[threadIdx.x] = mass;
    }
    __syncthreads();
  }

  __device__ Key winner(Key entry) {
    const int id = sampling::id_of(block_max(entry));
    return sampling::make_key(score(id), id);
  }

  __device__ static Key warp_max(Key key) {
    const uint32_t high = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(key >> 32));
    const uint32_t low = key >> 32 == high ? static_cast<uint32_t>(key) : 0;
    return Key{high} << 32 | __reduce_max_sync(kAllLanes, low);
  }
  __device__ static Extent warp_sum(Extent extent) {
    return {__reduce_add_sync(kAllLanes, extent.count), sum_lanes<32>(extent.mass)};
  }

  /// Gives lane i of every warp the value of warp i, and the remaining lanes zero.
  template <class T>
  __device__ T exchange(T value) {
    half_ ^= 1;
    if (lane() == 0) memory_.partials[half_][threadIdx.x / 32] = std::bit_cast<uint64_t>(value);
    __syncthreads();
    return std::bit_cast<T>(lane() < kWarps ? memory_.partials[half_][lane()] : uint64_t{0});
  }
  __device__ Key block_max(Key key) { return warp_max(exchange(warp_max(key))); }
  __device__ Extent block_sum(Extent extent) { return warp_sum(exchange(warp_sum(extent))); }

  Scores scores_;
  int tiles_;
  Team team_;
  RowMemory& memory_;
  Key low_;      // Tokens from here up are in play.
  Key ceiling_;  // Of the best tile.
  sampling::Weigher weigher_;
  float total_;
  int half_ = 0;
  int tiles_queued_ = 0;  // The shared counters, as they stood after the last pass.
  int keys_listed_ = 0;
};

}  // namespace treadle::cuda
