#pragma once

#include <cstdint>

#include "exec/executor.h"
#include "model/spec.h"

namespace treadle {

/// What a back end brings to the sizing of its cache.
struct CacheGeometry {
  int page_size = 0;
  int64_t free_bytes = 0;  ///< What the cache may take, unless the options give a size.
  /// What the back end keeps in one slot for all the model's recurrent blocks. See `Row`.
  int64_t state_bytes = 0;
  int state_chunk = 0;   ///< As in `Layout`. Ignored if there is no recurrent state.
  int64_t page_gap = 0;  ///< Granted if it costs under 2% of a page, and the context still fits.
};

/// Fills in the options left at zero that bound a step, from the back end's defaults.
ExecutorOptions with_defaults(ExecutorOptions options, const ModelSpec& spec, int max_sequences,
                              int max_step_tokens);

/// Outputs that one step may have, given options that have their defaults.
int max_step_outputs(const ExecutorOptions& options);

/// Positions in one ring of a layer with this window: a whole number of pages.
int ring_length(int window, int page_size);

/// What the weights leave of the memory available. Throws, with both sizes, if they do not fit.
int64_t memory_after_weights(int64_t weights, int64_t available);

/// Divides memory between pages, slots and snapshots. Blocks that name the same keys and values
/// count once. Throws an error that gives the sizes if the context asked for does not fit. Reads no
/// weights, so back ends call it before loading any.
Layout plan_layout(const ModelSpec& spec, const ExecutorOptions& options, CacheGeometry geometry);

}  // namespace treadle
