#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "treadle/types.h"

#ifdef __CUDACC__
#define TREADLE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TREADLE_HOST_DEVICE inline
#endif

/// The arithmetic of sampling, for every back end.
namespace treadle::sampling {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLargest = std::numeric_limits<float>::max();
inline constexpr float kSmallest = std::numeric_limits<float>::denorm_min();
inline constexpr float kLog2E = 1.44269504F;
inline constexpr int kAnyCount = std::numeric_limits<int>::max();
inline constexpr TokenId kNoToken = -1;

/// Tokens are summarised, and drawn, in tiles of this many consecutive ids.
inline constexpr int kTile = 256;

/// A token's place in the one total order: a larger key is a higher score or, on a tie, a lower id.
/// The tokens that a filter keeps are those from some key up.
using Key = uint64_t;
inline constexpr Key kNoKey = 0;
inline constexpr Key kAboveAll = Key{0xff800001} << 32;
inline constexpr uint32_t kLastId = 0xffffffff;

/// Orders floats as integers. Both zeros get one value.
TREADLE_HOST_DEVICE uint32_t to_ordered(float score) {
  const auto bits = std::bit_cast<uint32_t>(score);
  return bits >> 31 != 0 ? -bits : bits | 0x80000000;
}
TREADLE_HOST_DEVICE float from_ordered(uint32_t ordered) {
  return std::bit_cast<float>(ordered >> 31 != 0 ? ordered & 0x7fffffff : -ordered);
}
TREADLE_HOST_DEVICE Key make_key(float score, uint32_t id) {
  return Key{to_ordered(score)} << 32 | ~id;
}
TREADLE_HOST_DEVICE float score_of(Key key) { return from_ordered(key >> 32); }
TREADLE_HOST_DEVICE uint32_t id_of(Key key) { return ~static_cast<uint32_t>(key); }
TREADLE_HOST_DEVICE Key higher(Key a, Key b) { return a > b ? a : b; }

/// No key in the tile is higher, and its best token's is no lower than `tile_floor`.
TREADLE_HOST_DEVICE Key tile_ceiling(float best, int tile) { return make_key(best, tile * kTile); }
TREADLE_HOST_DEVICE Key tile_floor(float best, int tile) {
  return make_key(best, tile * kTile + kTile - 1);
}
TREADLE_HOST_DEVICE int tile_count(int tokens) { return (tokens + kTile - 1) / kTile; }

/// Turns a score into a weight, which is an unnormalised probability.
struct Weigher {
  bool probabilities = false;  ///< Scores are weights already.
  float scale = kLog2E;        ///< log2(e) / temperature.
  float reference = 0;         ///< The logit that weighs 1.

  /// Keeps NaN.
  TREADLE_HOST_DEVICE float operator()(float score) const {
    if (probabilities) return score < 0 ? 0 : score;
    float weight = (score - reference) * scale;
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(weight));
    return weight;
#else
    return std::exp2(weight);
#endif
  }
  TREADLE_HOST_DEVICE Weigher relative_to(float best) const {
    return {probabilities, scale, best == -kInfinity ? 0 : best};
  }
  /// The lowest key that can have any weight.
  TREADLE_HOST_DEVICE Key lowest() const {
    return make_key(probabilities ? kSmallest : -kLargest, kLastId);
  }
};

/// What the one pass over a row leaves of each tile.
struct alignas(8) TileSummary {
  float best;  ///< The highest score.
  float mass;  ///< The sum of the weights, relative to `best`. NaN if any score is.

  TREADLE_HOST_DEVICE float mass_by(const Weigher& row) const {
    return row.probabilities ? mass : mass * row(best);
  }
};

/// How much a set of tokens holds. Also serves as a limit on that.
struct alignas(8) Extent {
  int count;
  float mass;

  TREADLE_HOST_DEVICE bool reaches(const Extent& limit) const {
    return count >= limit.count || mass >= limit.mass;
  }
};

/// One row's thresholds. No value, however odd, can make a draw leave the vocabulary.
struct Policy {
  Weigher weigher;
  int top_k = kAnyCount;
  float top_p = 1;
  float min_p = 0;
  bool greedy = false;
  bool joint = false;  ///< Top-p is measured on the whole row, not on what the other filters left.
};

TREADLE_HOST_DEVICE Policy make_policy(float temperature, int top_k, float top_p, float min_p) {
  const bool greedy = !(temperature > 0 && top_p > 0) || top_k == 1;
  const float scale = fminf(fmaxf(kLog2E / temperature, kSmallest), kLargest);
  return {.weigher = {.scale = greedy ? kLog2E : scale},
          .top_k = top_k > 0 ? top_k : kAnyCount,
          .top_p = top_p,
          .min_p = min_p > 0 ? fminf(min_p, 1) : 0,
          .greedy = greedy};
}

enum class Purpose { draw, acceptance, residual };

/// Counter-based random numbers. The seed and the position choose a SplitMix64 stream, and the
/// round, the purpose and an index choose a place in it.
class Noise {
 public:
  TREADLE_HOST_DEVICE Noise(uint64_t seed, uint64_t position)
      : state_(mix(mix(seed) + (position + 1) * kStep)) {}

  TREADLE_HOST_DEVICE Noise of(Purpose purpose, uint64_t round = 0) const {
    return skip(round << 34 | static_cast<uint64_t>(purpose) << 32);
  }
  /// Tiles and tokens are both indexed from 0.
  TREADLE_HOST_DEVICE Noise of_tiles() const { return skip(uint64_t{1} << 31); }

  /// In (0, 1). It has all of a float's precision near 0, which gives rare tokens their due.
  TREADLE_HOST_DEVICE float uniform(uint32_t index = 0) const {
    return fminf(static_cast<float>(mix(state_ + index * kStep) | 1) * 0x1p-64F, 1 - 0x1p-24F);
  }

  /// A bijection that scatters every value but 0.
  TREADLE_HOST_DEVICE static uint64_t mix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

 private:
  static constexpr uint64_t kStep = 0x9e3779b97f4a7c15;

  TREADLE_HOST_DEVICE Noise skip(uint64_t places) const {
    Noise later = *this;
    later.state_ += places * kStep;
    return later;
  }

  uint64_t state_;
};

/// An entry in an exponential race. The largest entry is that of `index` with probability
/// proportional to `weight`. A maximum needs no order of evaluation, and rows that are alike mostly
/// have the same winner under the same noise, which is what lets drafts be verified by matching.
TREADLE_HOST_DEVICE Key race_entry(float weight, const Noise& noise, uint32_t index) {
  const float u = noise.uniform(index);
#ifdef __CUDA_ARCH__
  // The fast logarithm has an absolute error, so small arguments take the series.
  const float series = u * fmaf(u, fmaf(u, fmaf(u, 0.25F, 1.F / 3), 0.5F), 1);
  const float speed = __fdividef(weight, u < 0x1p-5F ? series : -__logf(1 - u));
#else
  const float speed = weight / -std::log1p(-u);
#endif
  return weight > 0 ? make_key(speed, index) : kNoKey;
}

/// True with probability min(1, target / draft).
TREADLE_HOST_DEVICE bool accepts(float target, float draft, const Noise& noise) {
  return noise.of(Purpose::acceptance).uniform() * draft < target;
}

}  // namespace treadle::sampling
