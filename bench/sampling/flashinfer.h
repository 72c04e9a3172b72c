#pragma once

#include <cuda_runtime_api.h>

#include "treadle/sampling.h"

/// FlashInfer's kernels, called as its Python functions call them by default.
namespace treadle::bench {

/// From probabilities, with the filters whose arrays are given; top-k with top-p is joint. All rows
/// have the same `top_k`.
cudaError_t flashinfer_sample(const SampleCall& call, int top_k, int vocabulary,
                              cudaStream_t stream);
cudaError_t flashinfer_verify(const VerifyCall& call, int vocabulary, cudaStream_t stream);

}  // namespace treadle::bench
