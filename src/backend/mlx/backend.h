#pragma once

#include <memory>

#include "exec/executor.h"
#include "model/spec.h"

namespace treadle::mlx {

std::unique_ptr<Executor> make_executor(const ModelSpec& spec, const ExecutorOptions& options);
Layout plan_executor(const ModelSpec& spec, const ExecutorOptions& options);

}  // namespace treadle::mlx
