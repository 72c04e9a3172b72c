#pragma once

#include "exec/executor.h"
#include "model/spec.h"

namespace treadle::cuda {

/// How a model would use the GPU's memory, worked out without taking any.
struct MemoryPlan {
  /// Throws an error that gives the sizes if the model does not fit.
  MemoryPlan(const ModelSpec& spec, const ExecutorOptions& wanted);

  ExecutorOptions options;  ///< With their defaults.
  Layout layout;
};

}  // namespace treadle::cuda
