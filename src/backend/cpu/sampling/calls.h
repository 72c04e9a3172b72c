#pragma once

#include "treadle/sampling.h"

/// The public sampling calls, already validated.
namespace treadle::cpu {

size_t sampling_workspace_bytes(int vocabulary);
void sample(const SampleCall& call, int vocabulary, void* workspace);
void verify(const VerifyCall& call, int vocabulary, void* workspace);

}  // namespace treadle::cpu
