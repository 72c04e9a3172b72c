#include "backend/cpu/sampling/tile.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/sampling/tile.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace treadle::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using namespace sampling;

constexpr hn::CappedTag<float, 16> kLanes;

/// Pads with -infinity.
HWY_INLINE auto load(std::span<const float> scores, size_t at) {
  const size_t left = scores.size() - at;
  if (HWY_LIKELY(left >= hn::Lanes(kLanes))) return hn::LoadU(kLanes, &scores[at]);
  return hn::LoadNOr(hn::Set(kLanes, -kInfinity), kLanes, &scores[at], left);
}

Extent weigh(std::span<const float> scores, int first_id, const Weigher& weigher, Key low,
             float* weights) {
  const auto low_score = hn::Set(kLanes, score_of(low));
  const auto last_tie = hn::Set(kLanes, static_cast<float>(int64_t{id_of(low)} - first_id));
  const auto reference = hn::Set(kLanes, weigher.reference);
  const auto scale = hn::Set(kLanes, weigher.scale);
  auto mass = hn::Zero(kLanes);
  size_t count = 0;
  for (size_t at = 0; at < scores.size(); at += hn::Lanes(kLanes)) {
    const auto score = load(scores, at);
    const auto late_tie = hn::And(hn::Eq(score, low_score), hn::Gt(hn::Iota(kLanes, at), last_tie));
    const auto kept = hn::Not(hn::Or(hn::Lt(score, low_score), late_tie));
    auto weight = score;
    if (!weigher.probabilities && !hn::AllFalse(kLanes, kept)) {
      // Results that would be subnormal are slow, and too small ever to be drawn.
      const auto power = hn::Mul(hn::Sub(score, reference), scale);
      const auto least = hn::Set(kLanes, -120);
      weight = hn::IfThenElseZero(hn::Gt(power, least), hn::Exp2(kLanes, hn::Max(power, least)));
      weight = hn::IfThenElse(hn::IsNaN(power), power, weight);
    }
    weight = hn::IfThenElseZero(kept, weight);
    hn::StoreU(weight, kLanes, weights + at);
    mass = hn::Add(mass, weight);
    count += hn::CountTrue(kLanes, kept);
  }
  return {static_cast<int>(count), hn::ReduceSum(kLanes, mass)};
}

TileSummary summarise(std::span<const float> scores, const Weigher& weigher) {
  auto bests = hn::Set(kLanes, -kInfinity);
  for (size_t at = 0; at < scores.size(); at += hn::Lanes(kLanes)) {
    bests = hn::Max(bests, load(scores, at));
  }
  const float best = hn::ReduceMax(kLanes, bests);
  float weights[kTile];
  return {best, weigh(scores, 0, weigher.relative_to(best), weigher.lowest(), weights).mass};
}

}  // namespace
}  // namespace treadle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace treadle::cpu {

HWY_EXPORT(summarise);
HWY_EXPORT(weigh);

sampling::TileSummary summarise_tile(std::span<const float> scores,
                                     const sampling::Weigher& weigher) {
  return HWY_DYNAMIC_DISPATCH(summarise)(scores, weigher);
}

sampling::Extent weigh_tile(std::span<const float> scores, int first_id,
                            const sampling::Weigher& weigher, sampling::Key low, float* weights) {
  return HWY_DYNAMIC_DISPATCH(weigh)(scores, first_id, weigher, low, weights);
}

}  // namespace treadle::cpu
#endif
