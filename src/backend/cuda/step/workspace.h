#pragma once

#include <vector>

#include "backend/cuda/kernels/routes.h"
#include "backend/cuda/lower/program.h"
#include "exec/executor.h"

namespace treadle::cuda {

/// What passes from block to block, for some of a step's tokens.
struct TokenArrays {
  int* positions = nullptr;
  std::vector<float2*> turns;  ///< For each group.
  float* residual = nullptr;
  float* squares = nullptr;
  Bf16* weighted = nullptr;
  Bf16* side_inputs = nullptr;
};

/// The activations of the largest step, in one allocation. Every block reuses them.
struct Workspace {
  Workspace(const Program& program, const ExecutorOptions& options);

  static int64_t bytes(const Program& program, const ExecutorOptions& options);

  TokenId* tokens = nullptr;
  int* token_rows = nullptr;
  std::vector<int*> places;  ///< For each group.
  TokenArrays all;
  TokenArrays gathered;  ///< Of the tokens that have outputs.

  float* factors = nullptr;
  int* bus_marks = nullptr;

  Bf16* reweighted = nullptr;  ///< Like `weighted`, for a block's further norms.
  Bf16* reordered = nullptr;   ///< A product's input, in the order of its columns.

  float* head_rows = nullptr;  ///< What a small kernel finishes: heads before their norm, or gates.
  Bf16* queries = nullptr;
  float* partials = nullptr;
  Bf16* inner = nullptr;    ///< The input of a block's last matrix.
  Bf16* outputs = nullptr;  ///< Its output, if that does not go straight to the stream.

  Bf16* delta_rows = nullptr;
  Bf16* delta_gates = nullptr;
  Bf16* delta_tiles = nullptr;
  ChunkTerms* delta_terms = nullptr;

  Routing routing;
  Bf16* routed = nullptr;  ///< The experts' sums, if they do not go straight to the stream.
  Bf16* sorted = nullptr;  ///< The experts' inputs, and later their outputs.
  float* sorted_factors = nullptr;

  float* logits = nullptr;

 private:
  Workspace() = default;

  DeviceArray<std::byte> memory_;
};

}  // namespace treadle::cuda
