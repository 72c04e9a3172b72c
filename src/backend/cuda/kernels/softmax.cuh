#pragma once

// The arithmetic of attention's softmax, in base 2. Every attention kernel takes it from here.
//
// A weight is 2^(score - reference). Floats and BF16 have so wide a range that any reference within
// kScoreSlack of the largest score serves. So each partition starts from 0, and nobody looks for
// the largest score unless the sum of the weights strays.

#include "backend/cuda/kernels/ptx.cuh"

namespace treadle::cuda {

/// The reference of a softmax over no keys. Finite, so that differences of it are not NaN.
inline constexpr float kNoScore = -1e30f;

/// One query's softmax so far.
struct Normalizer {
  float reference = kNoScore;
  float sum = 0;
};

/// Joins the softmax over some keys to the one over the keys that follow.
class Fold {
 public:
  __device__ Fold(const Normalizer& before, const Normalizer& after) {
    joined_.reference = fmaxf(before.reference, after.reference);
    before_ = exp2_fast(before.reference - joined_.reference);
    after_ = exp2_fast(after.reference - joined_.reference);
    joined_.sum = (*this)(before.sum, after.sum);
  }

  __device__ float operator()(float before, float after) const {
    return fmaf(before, before_, after * after_);
  }
  __device__ float before() const { return before_; }
  __device__ float after() const { return after_; }
  __device__ Normalizer joined() const { return joined_; }

 private:
  Normalizer joined_;
  float before_;
  float after_;
};

/// A head's sink in base 2, or a score that adds nothing.
__device__ inline float load_sink(const float* sinks, int head) {
  return sinks != nullptr ? sinks[head] * kLog2E : kNoScore;
}

/// What turns the weighted values into the output.
__device__ inline float output_factor(const Normalizer& normalizer, float sink) {
  const Fold fold(normalizer, {sink, 1});
  return __fdividef(fold(1, 0), fold.joined().sum);
}

/// Multiplies two values by the sigmoids of two adjacent gates.
__device__ inline void apply_gates(float& first, float& second, const float* gates) {
  const float2 gate = __ldcg(reinterpret_cast<const float2*>(gates));
  first *= reciprocal_fast(1 + exp2_fast(gate.x * -kLog2E));
  second *= reciprocal_fast(1 + exp2_fast(gate.y * -kLog2E));
}

__device__ inline float sum_in_quad(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

__device__ inline void open_partition(Normalizer (&normalizers)[2]) {
  normalizers[0] = normalizers[1] = {.reference = 0};
}

inline constexpr float kScoreSlack = 56;

/// A lane's part in one tile's softmax, for a warp's 16 queries. It has two queries, or with
/// kHalves of 1 minds only its first, and its sums cover only its own columns.
template <int kHalves>
class TileSoftmax {
 public:
  __device__ TileSoftmax(const float (&scores)[32], float scale, Normalizer (&normalizers)[2])
      : scores_(scores), scale_(scale), normalizers_(normalizers) {}

  /// Gives the first operand of the product with the values. If a reference moves, `values`, which
  /// are the weighted sums so far, follow it.
  template <int kValues>
  __device__ void weigh(uint4 (&weights)[4], float (&values)[kValues]) const {
    float sums[kHalves];
    exponentiate(weights, sums);
    // This holds for every query whose reference must move. For the others nothing changes.
    const auto strays = [](float sum) { return sum < 0x1p-51f || sum > 0x1p55f; };
    if (__any_sync(kAllLanes, strays(sums[0]) || strays(sums[kHalves - 1]))) {
      const float shrink[] = {move_reference(0), kHalves > 1 ? move_reference(1) : 1};
#pragma unroll
      for (int i = 0; i < kValues; ++i) values[i] *= shrink[i / 2 % 2];
      exponentiate(weights, sums);
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) normalizers_[half].sum = sums[half];
  }

 private:
  __device__ float score(int half, int i) const { return scores_[i / 2 * 4 + 2 * half + i % 2]; }

  __device__ void exponentiate(uint4 (&weights)[4], float (&sums)[kHalves]) const {
    uint32_t words[16] = {};
#pragma unroll
    for (int n = 0; n < 8; ++n) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const Normalizer& normalizer = normalizers_[half];
        const float first = exp2_fast(fmaf(score(half, 2 * n), scale_, -normalizer.reference));
        const float second = exp2_fast(fmaf(score(half, 2 * n + 1), scale_, -normalizer.reference));
        sums[half] = (n == 0 ? normalizer.sum : sums[half]) + (first + second);
        words[2 * n + half] = pack_bf16(first, second);
      }
    }
    memcpy(weights, words, sizeof words);
  }

  /// Up to the largest score, or down to it if these are the first keys seen. Gives the factor for
  /// what was summed before.
  __device__ float move_reference(int half) const {
    float top = score(half, 0);
#pragma unroll
    for (int i = 1; i < 16; ++i) top = fmaxf(top, score(half, i));
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2)) * scale_;
    Normalizer& normalizer = normalizers_[half];
    const bool is_empty = sum_in_quad(normalizer.sum) == 0;
    const float excess = top - normalizer.reference;
    if (excess > kScoreSlack || (is_empty && excess < -kScoreSlack && top > -INFINITY)) {
      const float shrink = is_empty ? 1 : exp2_fast(-excess);
      normalizer = {top, normalizer.sum * shrink};
      return shrink;
    }
    return 1;
  }

  const float (&scores_)[32];
  float scale_;
  Normalizer (&normalizers_)[2];
};

/// Completes the sums, after a partition's last tile.
__device__ inline void close_partition(Normalizer (&normalizers)[2]) {
#pragma unroll
  for (Normalizer& normalizer : normalizers) {
    normalizer.sum = sum_in_quad(normalizer.sum);
    if (normalizer.sum == 0) normalizer.reference = kNoScore;
  }
}

/// The folds of a lane's two queries, which also brings their `totals` up to date.
class LaneFold {
 public:
  __device__ LaneFold(Normalizer (&totals)[2], const Normalizer (&closed)[2])
      : folds_{{totals[0], closed[0]}, {totals[1], closed[1]}} {
    totals[0] = folds_[0].joined();
    totals[1] = folds_[1].joined();
  }

  /// The first half of `Fold`, which seldom has anything to do. Called by the whole warp.
  template <int kValues>
  __device__ void scale(float (&partition)[kValues]) const {
    if (__all_sync(kAllLanes, folds_[0].after() == 1 && folds_[1].after() == 1)) return;
#pragma unroll
    for (int i = 0; i < kValues; ++i) partition[i] *= folds_[i / 2 % 2].after();
  }

  /// The second half, for a lane's value number `i`.
  __device__ float operator()(int i, float total, float scaled) const {
    return fmaf(total, folds_[i / 2 % 2].before(), scaled);
  }

 private:
  Fold folds_[2];
};

}  // namespace treadle::cuda
