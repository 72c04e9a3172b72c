#pragma once

#include "treadle/sampling.h"

/// The public sampling calls, already validated. `stream` is a cudaStream_t.
namespace treadle::cuda {

size_t sampling_workspace_bytes(int batch, int vocabulary);
bool is_device_accessible(const void* memory);
void sample(const SampleCall& call, int vocabulary, void* workspace, void* stream);
void verify(const VerifyCall& call, int vocabulary, void* workspace, void* stream);

}  // namespace treadle::cuda
