#pragma once

#include <memory>

#include "exec/executor.h"
#include "model/spec.h"
#include "treadle/attention.h"

namespace treadle::cpu {

std::unique_ptr<Executor> make_executor(const ModelSpec& spec, const ExecutorOptions& options);
Layout plan_executor(const ModelSpec& spec, const ExecutorOptions& options);

/// `attention` is valid.
void paged_attention(const PagedAttention& attention);

}  // namespace treadle::cpu
