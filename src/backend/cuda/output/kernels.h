#pragma once

#include <cuda_runtime_api.h>

#include "exec/sampling/output_planner.h"

namespace treadle::cuda {

/// What changes from step to step. In device memory the step's jobs follow it.
struct OutputStep {
  int outputs = 0;
  const float* draft_distributions = nullptr;
  // In pinned memory, per output.
  TokenId* tokens = nullptr;
  float* logprobs = nullptr;
  TokenLogprob* top = nullptr;
};

/// Nothing here changes after the stage is made.
struct OutputParams {
  sampling::OutputArrays arrays;
  const OutputStep* step = nullptr;
  sampling::TileSummary* summaries = nullptr;  ///< [outputs, tiles of the vocabulary]
  TokenId* drawn = nullptr;                    ///< Per output.
  unsigned* finished = nullptr;  ///< At a row's first draw: how many are done. Zero between steps.
};

/// What the kernels of a step must be ready for.
struct OutputNeeds {
  bool sweeps = false;  ///< Passes that are worth a cluster.
  bool extras = false;  ///< Processors, or distributions.
  bool logprobs = false;
};

TREADLE_HOST_DEVICE bool may_sweep(const sampling::OutputJob& job) {
  return may_sweep(job.policy) || job.uses_distributions();
}

/// Replaces a slot's marks and special tokens. The spans are in pinned memory.
void launch_admission(const sampling::OutputArrays& arrays, int slot,
                      std::span<const sampling::MarkedToken> marks,
                      std::span<const sampling::SpecialToken> specials, cudaStream_t stream);

void launch_outputs(const OutputParams& params, OutputNeeds needs, int capacity,
                    cudaStream_t stream);

}  // namespace treadle::cuda
