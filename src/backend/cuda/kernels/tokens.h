#pragma once

// The small kernels that work token by token, at either end of the blocks and inside them.

#include "backend/cuda/kernels/pointwise.h"
#include "exec/output_inputs.h"

namespace treadle::cuda {

struct StepRow {
  int slot = 0;
  int first_token = 0;
  int count = 0;
  int start = 0;  ///< -1 takes the start and the first token from the slot's cursor.
};

struct ResolveParams {
  StepArray<StepRow> rows;
  StepArray<TokenId> given_tokens;
  int capacity = 0;  ///< Of tokens; never fewer than there are rows.
  Cursor* cursors = nullptr;
  TokenId* tokens = nullptr;
  int* positions = nullptr;
  int* token_rows = nullptr;  ///< -1 for padding.
};

/// Works out each token's id and position, and moves the cursors on.
void run_resolve(Queue& queue, int rows, const ResolveParams& params);

/// How one row reaches its pages in one group of layers.
struct RowPages {
  int table = 0;  ///< Index in the tables of its page 0.
  int write_from = 0;
};

/// What the layers that share a window and a RoPE need to know of each token.
struct PlaceParams {
  const int* positions = nullptr;
  const int* token_rows = nullptr;
  StepArray<RowPages> rows;
  StepArray<int> tables;
  int page_shift = 0;
  const float* frequencies = nullptr;
  int frequency_count = 0;
  float rope_scale = 1;
  int* places = nullptr;
  float2* turns = nullptr;
  /// If this is set, only the tokens of `chosen` are taken, and these get their positions.
  int* chosen_positions = nullptr;
  StepArray<int> chosen;
};

void run_place(Queue& queue, int tokens, const PlaceParams& params);

struct EmbedParams {
  PackedMatrix table;
  const TokenId* tokens = nullptr;
  float scale = 1;
  Residual residual;
};

/// Later kernels start only once this one has its inputs, so they can read at once what the kernels
/// above wrote.
void run_embed(Queue& queue, int tokens, const EmbedParams& params);

struct HeadNormParams {
  const float* rows = nullptr;  ///< Each token's start with its query, key and value rows.
  int row_stride = 0;
  DeviceNorm norms[3];  ///< Of queries, keys and values.
  HeadOutputs heads;
};

/// The `heads` epilogue for blocks that normalise each head first, which no tile can do alone.
void run_head_norm(Queue& queue, int tokens, const HeadNormParams& params);

/// Positions [first, first + count) of a scratch page, which belong in a ring's page.
struct RingRun {
  int from_page = 0;
  int to_page = 0;
  int first = 0;
  int count = 0;
};

struct RingStoreParams {
  StepArray<RingRun> runs;
  KvView cache;
  int kv_heads = 0;
};

void run_ring_store(Queue& queue, int runs, const RingStoreParams& params);

struct GatherParams {
  StepArray<int> tokens;  ///< The token of each output.
  Residual from;
  Residual to;
  const Bf16* side_inputs = nullptr;
  Bf16* gathered_side_inputs = nullptr;
  int side_stride = 0;
};

/// Brings together the tokens that have outputs.
void run_gather(Queue& queue, int outputs, const GatherParams& params);

/// Does nothing, but ends the profile's last span and begins one of this name.
void run_marker(Queue& queue, const char* name);

}  // namespace treadle::cuda
