#pragma once

// The kernels around the experts' two products.

#include "backend/cuda/kernels/routes.h"
#include "backend/cuda/runtime/queue.h"

namespace treadle::cuda {

struct RouterParams {
  Routing routing;
  PackedMatrix weights;
  Panel input;
  NormInput norm;
};

/// Works out the logits and the norm's factors.
void run_router(Queue& queue, const RouterParams& params);

/// Chooses each token's experts, unless it is lone. For a narrow step it also writes the tiles.
void run_choice(Queue& queue, const Routing& routing);

struct DispatchParams {
  Routing routing;
  int tile_tokens = 0;
  int width = 0;
  Panel input;
  Panel sorted;
  float* sorted_factors = nullptr;
};

/// For a wide step: sorts the activations by expert, and writes the tiles.
void run_dispatch(Queue& queue, const DispatchParams& params);

struct CombineParams {
  Routing routing;
  const Bf16* outputs = nullptr;  ///< [columns, width]
  const float* scales = nullptr;  ///< [experts], if any: they multiply the weights.
  const Bf16* shared = nullptr;   ///< [tokens, width]: a shared expert's that is not in the stack.
  Residual residual;
  Bf16* sums = nullptr;       ///< [tokens, width]. If set, takes the sums in place of the stream.
  int64_t* report = nullptr;  ///< If set, gets `experts_used`.
};

/// Adds each token's weighted outputs to the residual stream, in the order of its choices.
void run_combine(Queue& queue, const CombineParams& params);

}  // namespace treadle::cuda
