#pragma once

// From the router's logits to a token's experts and their weights.

#include "backend/cuda/kernels/ptx.cuh"
#include "backend/cuda/kernels/routes.h"

namespace treadle::cuda {

/// Orders floats as unsigned numbers, all above zero.
__device__ inline unsigned to_key(float value) {
  const unsigned bits = __float_as_uint(value);
  return max(bits ^ (int(bits) >> 31 | 0x80000000), 1U);
}

__device__ inline float from_key(unsigned key) {
  return __uint_as_float(key ^ (int(~key) >> 31 | 0x80000000));
}

/// A warp's work on one token, among up to kExperts experts. It can be made before the logits are.
template <int kExperts>
class ExpertChooser {
 public:
  __device__ explicit ExpertChooser(const Routing& routing) : routing_(routing) {
#pragma unroll
    for (int i = 0; i < kExperts / 32; ++i) {
      bias_[i] = routing.bias != nullptr && exists(i) ? __ldcg(routing.bias + expert(i)) : 0;
    }
  }

  /// Lane i gets choice i, with its logit for a weight and no column. A shared expert weighs
  /// nothing.
  __device__ Choice choose(int token) const {
    return routing_.routed_experts() <= kExperts / 2 ? choose<kExperts / 64>(token)
                                                     : choose<kExperts / 32>(token);
  }

  /// Turns the choices' logits into their weights.
  __device__ static Choice weigh(Choice choice) {
    const float weight = __expf(choice.weight - __shfl_sync(kAllLanes, choice.weight, 0));
    float sum = weight;
#pragma unroll
    for (int step = 1; step < kMaxActiveExperts; step *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, step);
    }
    choice.weight = __fdividef(weight, sum);
    return choice;
  }

 private:
  __device__ static int expert(int i) { return 32 * i + lane_id(); }
  __device__ bool exists(int i) const { return expert(i) < routing_.routed_experts(); }

  template <int kPerLane>
  __device__ void load_keys(unsigned (&keys)[kPerLane], int token) const {
    const int count = routing_.logit_count;
    const float* logits = routing_.logits + token * kRouterParts * count;
    const float factor = __ldcg(routing_.factors + token);
    float parts[kPerLane][kRouterParts];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
#pragma unroll
      for (int part = 0; part < kRouterParts; ++part) {
        parts[i][part] = exists(i) ? __ldcg(logits + part * count + expert(i)) : 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      float sum = 0;
#pragma unroll
      for (const float part : parts[i]) sum += part;
      keys[i] = exists(i) ? to_key(fmaf(sum, factor, bias_[i])) : 0;
    }
  }

  template <int kPerLane>
  __device__ Choice choose(int token) const {
    unsigned keys[kPerLane];
    load_keys(keys, token);
    Choice choice{.expert = routing_.load.experts - 1};
    float logit = -INFINITY;
#pragma unroll 1
    for (int rank = 0; rank < routing_.routed_choices(); ++rank) {
      unsigned best = 0;
      int best_expert = 0;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (keys[i] > best) best = keys[i], best_expert = expert(i);
      }
      const unsigned top = __reduce_max_sync(kAllLanes, best);
      const int chosen = __reduce_min_sync(kAllLanes, best == top ? best_expert : INT_MAX);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) keys[i] = expert(i) == chosen ? 0 : keys[i];
      if (lane_id() == rank) choice.expert = chosen, logit = from_key(top);
    }
    choice.weight = logit;
    return choice;
  }

  const Routing& routing_;
  float bias_[kExperts / 32];
};

__device__ inline void count_experts_used(const Routing& routing, int experts) {
  atomicAdd(reinterpret_cast<unsigned long long*>(routing.experts_used),
            experts - routing.ends_with_shared);
}

}  // namespace treadle::cuda
