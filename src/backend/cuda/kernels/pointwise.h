#pragma once

// The small kernels between products, for what no epilogue can do: it needs a whole token, or the
// outputs of two products.

#include "backend/cuda/kernels/linear.h"

namespace treadle::cuda {

/// An RMS norm. With no weight there is none, and values pass unchanged.
struct DeviceNorm {
  const float* weight = nullptr;
  float epsilon = 0;

  __host__ __device__ explicit operator bool() const { return weight != nullptr; }
};

/// stream = (stream + norm(the sum of the branches, each after its own norm)) * scale
struct JoinParams {
  struct Branch {
    const Bf16* rows = nullptr;  ///< [tokens, padded width], if there is such a branch.
    DeviceNorm norm;
  };

  Branch branches[2];
  DeviceNorm norm;
  float scale = 1;
  int width = 0;  ///< Not padded.
  Residual residual;
};

void run_join(Queue& queue, int tokens, const JoinParams& params);

/// Makes `weighted` afresh from the stream's values, for a second norm of them.
void run_reweigh(Queue& queue, int tokens, const Residual& residual);

/// output = activation(gates, values). Columns from `columns` to `gate_stride` get zeros.
struct ActivationParams {
  const float* gates = nullptr;
  int gate_stride = 0;
  const Bf16* values = nullptr;
  int value_stride = 0;
  int columns = 0;
  Activation activation;
  Panel output;
};

void run_activation(Queue& queue, int tokens, const ActivationParams& params);

/// Each of a token's `count` vectors becomes norm(itself) + table_scale * table[token].
struct SideInputParams {
  Bf16* rows = nullptr;
  int row_stride = 0;
  int count = 0;
  int size = 0;
  DeviceNorm norm;
  PackedMatrix table;
  float table_scale = 1;
  const TokenId* tokens = nullptr;
};

void run_side_inputs(Queue& queue, int tokens, const SideInputParams& params);

struct CapParams {
  float* logits = nullptr;
  int row_stride = 0;
  float cap = 0;
};

/// logit = cap * tanh(logit / cap)
void run_cap(Queue& queue, int outputs, const CapParams& params);

}  // namespace treadle::cuda
