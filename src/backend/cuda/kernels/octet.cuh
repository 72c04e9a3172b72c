#pragma once

// Arithmetic for the small kernels, most of which give a thread 8 columns of a token.

#include "backend/cuda/kernels/arrays.h"
#include "backend/cuda/kernels/ptx.cuh"

namespace treadle::cuda {

struct alignas(16) Octet {
  float values[8];

  __device__ static Octet load(const float* from) {
    const float4 low = __ldcg(reinterpret_cast<const float4*>(from));
    const float4 high = __ldcg(reinterpret_cast<const float4*>(from) + 1);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  __device__ static Octet load(const Bf16* from) {
    return widen(__ldcg(reinterpret_cast<const uint4*>(from)));
  }

  __device__ static Octet widen(const uint4& pairs) {
    const float2 a = unpack_bf16(pairs.x);
    const float2 b = unpack_bf16(pairs.y);
    const float2 c = unpack_bf16(pairs.z);
    const float2 d = unpack_bf16(pairs.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }

  __device__ uint4 narrow() const {
    return {pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3]),
            pack_bf16(values[4], values[5]), pack_bf16(values[6], values[7])};
  }

  __device__ void store(Bf16* to) const { *reinterpret_cast<uint4*>(to) = narrow(); }

  __device__ float dot(const Octet& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(values[i], other.values[i], sum);
    return sum;
  }

  __device__ float squares() const { return dot(*this); }

  /// this += other * factor
  __device__ void add(const Octet& other, float factor) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = fmaf(other.values[i], factor, values[i]);
  }

  __device__ friend Octet operator*(Octet a, const Octet& b) {
#pragma unroll
    for (int i = 0; i < 8; ++i) a.values[i] *= b.values[i];
    return a;
  }

  __device__ friend Octet operator*(Octet a, float factor) {
#pragma unroll
    for (float& value : a.values) value *= factor;
    return a;
  }
};

/// Each run of kLanes lanes gets its own sum.
template <int kLanes>
__device__ inline float sum_over_lanes(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

__device__ inline float rms_factor(float squares, int count, float epsilon) {
  return rsqrtf(__fdividef(squares, count) + epsilon);
}

__device__ inline float sigmoid(float x) { return reciprocal_fast(1 + exp2_fast(x * -kLog2E)); }

}  // namespace treadle::cuda
