#pragma once

#include "backend/mlx/blocks.h"
#include "backend/mlx/kv_cache.h"
#include "exec/executor.h"
#include "exec/output_inputs.h"

namespace treadle::mlx {

/// Runs a step whose rows have their true starts, and writes its logits. Returns what it counted.
ExecutorCounters forward(const LoweredModel& model, KvCache& cache, const Step& step,
                         const OutputInputs& out);

}  // namespace treadle::mlx
