#include "backend/cpu/kernels/vector_ops.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/vector_ops.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// Per-target headers come after highway.h.
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace treadle::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
constexpr hn::ScalableTag<float> kFloats;
using Floats = hn::Vec<decltype(kFloats)>;
constexpr int kLanes = hn::MaxLanes(kFloats);

void add_scaled(const float* x, float factor, float* sum, int count) {
  const auto factors = hn::Set(kFloats, factor);
  for (int i = 0; i < count; i += kLanes) {
    const auto total = hn::MulAdd(hn::LoadU(kFloats, x + i), factors, hn::LoadU(kFloats, sum + i));
    hn::StoreU(total, kFloats, sum + i);
  }
}

void scale(float* x, float factor, int count) {
  for (int i = 0; i < count; i += kLanes) {
    hn::StoreU(hn::Mul(hn::LoadU(kFloats, x + i), hn::Set(kFloats, factor)), kFloats, x + i);
  }
}

/// x / (1 + e^power), with the power kept clear of overflow and of slow subnormal numbers.
HWY_INLINE Floats logistic(Floats x, Floats power) {
  const auto bound = hn::Set(kFloats, 60);
  const auto bounded = hn::Clamp(power, hn::Neg(bound), bound);
  return hn::Div(x, hn::Add(hn::Set(kFloats, 1), hn::Exp(kFloats, bounded)));
}

void multiply_by_sigmoid(float* x, const float* gates, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const auto power = hn::Neg(hn::LoadU(kFloats, gates + i));
    hn::StoreU(logistic(hn::LoadU(kFloats, x + i), power), kFloats, x + i);
  }
}

void soft_cap(float* x, float cap, int count) {
  const auto caps = hn::Set(kFloats, cap);
  for (int i = 0; i < count; i += kLanes) {
    const auto value = hn::LoadU(kFloats, x + i);
    const auto capped = hn::Mul(caps, hn::Tanh(kFloats, hn::Div(value, caps)));
    hn::StoreU(hn::IfThenElse(hn::IsNaN(value), value, capped), kFloats, x + i);
  }
}

void rms_norm(const float* x, const float* weight, float epsilon, float* out, int count) {
  auto squares = hn::Zero(kFloats);
  for (int i = 0; i < count; i += kLanes) {
    const auto value = hn::LoadU(kFloats, x + i);
    squares = hn::MulAdd(value, value, squares);
  }
  const auto scale =
      hn::Set(kFloats, 1 / std::sqrt(hn::ReduceSum(kFloats, squares) / count + epsilon));
  for (int i = 0; i < count; i += kLanes) {
    const auto scaled = hn::Mul(hn::LoadU(kFloats, x + i), scale);
    hn::StoreU(hn::Mul(scaled, hn::LoadU(kFloats, weight + i)), kFloats, out + i);
  }
}

void rotate_heads(float* x, int heads, int head_size, const float* turn) {
  const hn::CappedTag<float, 8> floats;
  const int half = head_size / 2;
  for (int head = 0; head < heads; ++head, x += head_size) {
    for (int i = 0; i < half; i += hn::Lanes(floats)) {
      const auto cos = hn::LoadU(floats, turn + i), sin = hn::LoadU(floats, turn + half + i);
      const auto first = hn::LoadU(floats, x + i), second = hn::LoadU(floats, x + half + i);
      hn::StoreU(hn::NegMulAdd(second, sin, hn::Mul(first, cos)), floats, x + i);
      hn::StoreU(hn::MulAdd(first, sin, hn::Mul(second, cos)), floats, x + half + i);
    }
  }
}

void apply_gate(const float* gates, const float* ups, const Gate& gate, float* out, int count) {
  const auto clamp = hn::Set(kFloats, gate.clamp), up_offset = hn::Set(kFloats, gate.up_offset);
  const auto linear = hn::Set(kFloats, -gate.alpha), cubic = hn::Set(kFloats, -gate.cubic);
  for (int i = 0; i < count; i += kLanes) {
    const auto g = hn::Min(clamp, hn::LoadU(kFloats, gates + i));
    const auto u = hn::Min(clamp, hn::Max(hn::Neg(clamp), hn::LoadU(kFloats, ups + i)));
    const auto factor = hn::MulAdd(hn::Mul(cubic, g), g, linear);
    const auto gated = logistic(g, hn::Mul(g, factor));
    hn::StoreU(hn::Mul(gated, hn::Add(u, up_offset)), kFloats, out + i);
  }
}

}  // namespace
}  // namespace treadle::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace treadle::cpu {

HWY_EXPORT(add_scaled);
HWY_EXPORT(scale);
HWY_EXPORT(multiply_by_sigmoid);
HWY_EXPORT(soft_cap);
HWY_EXPORT(rms_norm);
HWY_EXPORT(rotate_heads);
HWY_EXPORT(apply_gate);

void add_scaled(const float* x, float factor, float* sum, int count) {
  HWY_DYNAMIC_DISPATCH(add_scaled)(x, factor, sum, count);
}
void scale(float* x, float factor, int count) { HWY_DYNAMIC_DISPATCH(scale)(x, factor, count); }
void multiply_by_sigmoid(float* x, const float* gates, int count) {
  HWY_DYNAMIC_DISPATCH(multiply_by_sigmoid)(x, gates, count);
}
void soft_cap(float* x, float cap, int count) { HWY_DYNAMIC_DISPATCH(soft_cap)(x, cap, count); }
void rms_norm(const float* x, const float* weight, float epsilon, float* out, int count) {
  HWY_DYNAMIC_DISPATCH(rms_norm)(x, weight, epsilon, out, count);
}
void rotate_heads(float* x, int heads, int head_size, const float* turn) {
  HWY_DYNAMIC_DISPATCH(rotate_heads)(x, heads, head_size, turn);
}
void apply_gate(const float* gates, const float* ups, const Gate& gate, float* out, int count) {
  HWY_DYNAMIC_DISPATCH(apply_gate)(gates, ups, gate, out, count);
}

}  // namespace treadle::cpu
#endif
