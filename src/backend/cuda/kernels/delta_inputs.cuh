#pragma once

// What the two forms of the delta rule share: where a token's inputs are, and what becomes of them.

#include "backend/cuda/kernels/delta_net.h"
#include "backend/cuda/kernels/octet.cuh"
#include "backend/cuda/kernels/stamped.cuh"

namespace treadle::cuda {

inline constexpr float kQueryScale = 0.088388348F;  // 1 / sqrt(kDeltaSize)

/// Which of the rows' heads is a value head's query (0), key (1), value (2) or output gate (3).
__device__ inline int head_of(const DeltaWeights& weights, int value_head, int part) {
  if (part >= 2) return 2 * weights.key_heads + (part - 2) * weights.value_heads + value_head;
  return part * weights.key_heads + value_head / (weights.value_heads / weights.key_heads);
}

__device__ inline const Bf16* head_input(const DeltaParams& p, int token, int head) {
  return p.rows + int64_t{token} * p.row_stride + head * kDeltaSize;
}

__device__ inline DeltaState& state_of(const DeltaParams& p, int slot, int value_head) {
  return p.states[int64_t{slot} * p.slot_stride + value_head];
}

/// A BF16 value in a register of its own, so that nothing waits for its load until it is used.
struct Loaded {
  uint32_t bits = 0;

  __device__ static Loaded from(const Bf16* address) { return {__ldcg(&address->bits)}; }
  __device__ float value() const { return __uint_as_float(bits << 16); }
  __device__ Bf16 stored() const { return {static_cast<uint16_t>(bits)}; }
};

struct GateInputs {
  Loaded decay;
  Loaded strength;
};

__device__ inline GateInputs load_gates(const DeltaParams& p, int token, int value_head) {
  const Bf16* gates = p.gates + int64_t{token} * p.gate_stride + value_head;
  return {Loaded::from(gates), Loaded::from(gates + p.weights.value_heads)};
}

__device__ inline float silu(float x) { return x * sigmoid(x); }

/// The inputs are in the order of their positions.
__device__ inline float convolve(const float4& taps, float a, float b, float c, float d) {
  return silu(fmaf(taps.w, d, fmaf(taps.z, c, fmaf(taps.y, b, taps.x * a))));
}

/// What gives a head unit length.
__device__ inline float unit_factor(float squares) { return rsqrtf(squares + 1e-6F); }

/// One value head's gates.
class HeadGates {
 public:
  __device__ HeadGates(const DeltaWeights& weights, int value_head)
      : rate_(weights.decay_rates[value_head] * -kLog2E), bias_(weights.decay_bias[value_head]) {}

  __device__ float log2_decay(const GateInputs& inputs) const {
    const float x = inputs.decay.value() + bias_;
    return rate_ * (fmaxf(x, 0) + log1pf(exp2_fast(fabsf(x) * -kLog2E)));
  }

  __device__ static float strength(const GateInputs& inputs) {
    return sigmoid(inputs.strength.value());
  }

 private:
  float rate_;
  float bias_;
};

void run_delta_chunks(Queue& queue, const DeltaGrid& grid, const DeltaParams& params);

}  // namespace treadle::cuda
