#pragma once

#include "backend/cuda/lower/program.h"

namespace treadle::cuda {

/// Gives products the `idle_work` that keeps the memory bus busy in a small step, while attention
/// and routing run.
void plan_idle_work(Program& program);

}  // namespace treadle::cuda
