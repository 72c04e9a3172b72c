#pragma once

#include <memory>
#include <optional>
#include <string>

#include "exec/executor.h"
#include "model/spec.h"
#include "treadle/attention.h"

namespace treadle::cuda {

/// Why there is no GPU to use, or nothing if there is one.
std::optional<std::string> why_unavailable();

std::unique_ptr<Executor> make_executor(const ModelSpec& spec, const ExecutorOptions& options);

/// The layout that `make_executor` would give. Takes none of the GPU's memory.
Layout plan_executor(const ModelSpec& spec, const ExecutorOptions& options);

/// The arguments must be valid.
void paged_attention(const PagedAttention& attention, void* stream);

}  // namespace treadle::cuda
