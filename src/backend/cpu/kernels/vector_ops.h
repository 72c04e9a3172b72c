#pragma once

#include "backend/cpu/kernels/matmul.h"

namespace treadle::cpu {

// Operations on one token. Every count and size is a multiple of 16.

/// sum += factor * x
void add_scaled(const float* x, float factor, float* sum, int count);

/// x *= factor
void scale(float* x, float factor, int count);

/// x *= sigmoid(gates). `gates` may be `x`.
void multiply_by_sigmoid(float* x, const float* gates, int count);

/// x = cap * tanh(x / cap)
void soft_cap(float* x, float cap, int count);

/// out = x * weight / sqrt(mean(x^2) + epsilon). `out` may be `x`.
void rms_norm(const float* x, const float* weight, float epsilon, float* out, int count);

/// Turns dimensions i and i + head_size / 2 of each head. `turn` is the cosines, then the sines.
void rotate_heads(float* x, int heads, int head_size, const float* turn);

void apply_gate(const float* gates, const float* ups, const Gate& gate, float* out, int count);

}  // namespace treadle::cpu
