#pragma once

#include <cstdint>

#include "exec/executor.h"
#include "model/spec.h"

namespace treadle::mlx {

/// The pages to give a strip that must hold `positions`, with room to grow. See `Pages`.
int strip_size(int positions);

/// The pages that all strips may have: enough for any batch whose sequences share none.
int64_t strip_budget(const Layout& layout);

/// Unless the options size the cache, it and the strips take two thirds of `free_bytes`.
Layout plan_cache(const ModelSpec& spec, ExecutorOptions options, int64_t free_bytes);

}  // namespace treadle::mlx
