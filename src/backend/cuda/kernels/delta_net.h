#pragma once

// The gated delta rule, from a block's projections to the input of its last matrix.
//
// It has two forms, which round differently. The recurrence takes one token at a time, in float32.
// The chunked form takes 64 at a time on the tensor cores. In neither do a token's bits depend on
// where its row starts or ends.

#include "backend/cuda/kernels/arrays.h"
#include "backend/cuda/runtime/queue.h"
#include "treadle/layout.h"

namespace treadle::cuda {

inline constexpr int kDeltaSize = 128;  ///< Of every query, key and value head.
inline constexpr int kDeltaTaps = 4;
inline constexpr int kDeltaChunk = 64;

/// One value head's state in one slot. Heads that share keys each keep a copy of their inputs, so
/// that no block reads what another writes.
struct alignas(128) DeltaState {
  static constexpr int kHistory = kDeltaTaps - 1;

  float4 matrix[kDeltaSize / 4][kDeltaSize];  ///< [key / 4, value, key % 4]
  /// The query, key and value that entered the convolution, from `position - kHistory` on. Those
  /// from `position` on are drafts, which are not in the matrix yet.
  Bf16 inputs[kHistory + kMaxDrafts][3][kDeltaSize];
  Bf16 draft_gates[kMaxDrafts][2];  ///< The decay's input and the strength's.
  int position;
};

/// Tokens of one row that take the recurrence.
struct alignas(16) DeltaRun {
  int slot = 0;
  int first_token = 0;
  int count = 0;
  int drafts = 0;
};

/// Chunk `index` of the `count` that a row has.
struct DeltaChunk {
  int slot = 0;
  int first_token = 0;
  int index = 0;
  int count = 0;
  int snapshot_after = 0;  ///< If not 0, `snapshot_slot` gets the state after so many chunks.
  int snapshot_slot = 0;
};

/// What one value head needs of a chunk besides its tokens, and can be worked out with no state.
/// Triangular matrices are blocks of 16 x 16, row by row, as registers for the tensor cores.
struct alignas(16) ChunkTerms {
  static constexpr int kBlocks = 10;

  uint4 inverse[kBlocks][32];     ///< From the state's errors to the values that are written.
  uint4 scores[kBlocks][32];      ///< From those values to the outputs.
  float from_start[kDeltaChunk];  ///< The decay up to and including each token.
  float to_end[kDeltaChunk];      ///< The decay after it.
};

struct DeltaWeights {
  int key_heads = 0;
  int value_heads = 0;
  const float4* taps = nullptr;  ///< [channels]
  const float* decay_rates = nullptr;
  const float* decay_bias = nullptr;
  const float* norm_weight = nullptr;
  float norm_epsilon = 0;

  /// The query, key and value heads together.
  __host__ __device__ int heads() const { return 2 * key_heads + value_heads; }
};

struct DeltaParams {
  DeltaWeights weights;
  /// For each token the queries, the keys, the values and then the output's gate.
  const Bf16* rows = nullptr;
  int row_stride = 0;
  /// For each token the inputs of the decays, and then of the strengths.
  const Bf16* gates = nullptr;
  int gate_stride = 0;
  const int* positions = nullptr;

  DeltaState* states = nullptr;  ///< This block's, in slot 0.
  int slot_stride = 0;
  Panel output;

  StepArray<DeltaRun> runs;
  StepArray<DeltaChunk> chunks;
  StepArray<int> first_chunks;  ///< Of each row that has any.
  Bf16* tiles = nullptr;        ///< Scratch: [chunks, heads, kDeltaChunk, kDeltaSize]
  ChunkTerms* terms = nullptr;  ///< Scratch: [chunks, value heads]
};

/// The sizes of the three lists. `runs` may be an upper bound, unless there are none.
struct DeltaGrid {
  int runs = 0;
  int chunks = 0;
  int first_chunks = 0;

  auto operator<=>(const DeltaGrid&) const = default;
};

/// A row's run follows its chunks.
void run_delta_net(Queue& queue, const DeltaGrid& grid, const DeltaParams& params);

}  // namespace treadle::cuda
