#pragma once

#include <memory>

#include "exec/executor.h"
#include "model/spec.h"

namespace treadle {

/// Turns `automatic` into `cuda` if there is a usable GPU, else `cpu`. Throws, with the reason, if
/// `cuda` or `mlx` is asked for and cannot be had.
Device resolve_device(Device wanted);

/// Loads the model's weights on the device. What cannot run or fit there is refused first.
std::unique_ptr<Executor> make_executor(Device device, const ModelSpec& spec,
                                        const ExecutorOptions& options);

/// The layout that `make_executor` would give, or its refusal. No matrices are read.
Layout plan_executor(Device device, const ModelSpec& spec, const ExecutorOptions& options);

}  // namespace treadle
