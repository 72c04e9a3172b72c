#pragma once

#include "backend/cuda/step/step_plan.h"
#include "backend/cuda/step/workspace.h"

namespace treadle::cuda {

/// What a forward pass works on. None of it moves, so a captured pass stays good.
struct ForwardContext {
  const Program& program;
  const Workspace& workspace;
  const KvCache& cache;
  const std::byte* block;  ///< The device's copy of the StepPlanner's.
  Cursor* cursors;
  int64_t* experts_used;  ///< In host memory: gets the routing's running total.
};

/// Queues the kernels that take a step from its tokens to its logits.
void run_forward(Queue& queue, const ForwardContext& context, const StepShape& shape);

}  // namespace treadle::cuda
