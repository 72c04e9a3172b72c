#pragma once

// How one block's tokens are spread over its experts. Each token takes a column of the experts'
// activations for each expert that it chooses, and the columns of one expert are adjacent.

#include <algorithm>

#include "backend/cuda/kernels/arrays.h"
#include "base/integers.h"

namespace treadle::cuda {

inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxActiveExperts = 16;
/// Up to this many experts, a warp chooses among them in a few registers.
inline constexpr int kFewExperts = 256;
/// The router's matrix is too small to spread by rows, so it is split along K instead, in the same
/// way for every batch.
inline constexpr int kRouterParts = 3;
/// An array of tiles has room for at least this many: they are read without waiting for the count.
inline constexpr int kTilesReadAtOnce = 32;

struct ExpertLoad {
  int tokens = 0;
  int experts = 0;
  int active = 0;
};

constexpr int most_experts_used(const ExpertLoad& load) {
  return std::min(load.tokens * load.active, load.experts);
}

constexpr int most_expert_tiles(const ExpertLoad& load, int tile_tokens) {
  return most_experts_used(load) +
         (load.tokens <= tile_tokens ? 0 : load.tokens * load.active / tile_tokens);
}

/// Columns that the experts' activations need.
constexpr int expert_columns(const ExpertLoad& load) {
  const int used = most_experts_used(load);
  return load.tokens <= kNarrowTokens ? used * load.tokens
                                      : round_up(load.tokens * load.active + 7 * used, 8);
}

/// Columns [first, first + count) of the activations, to be multiplied by one matrix of a stack.
struct alignas(16) TokenTile {
  int matrix = 0;
  int first = 0;
  int count = 0;
  int unused = 0;  ///< Padding would be copied byte by byte.
};

struct alignas(16) Choice {
  int expert = 0;
  int column = 0;
  float weight = 0;
  int unused = 0;
};

struct Routing {
  ExpertLoad load;
  /// The last of `load.experts` is shared. It competes with none, and is every token's last choice.
  bool ends_with_shared = false;
  /// The router's rows: the routed experts, and then a shared expert's weight if it has one.
  int logit_count = 0;
  const int* live_tokens = nullptr;  ///< The rest of `load.tokens` are padding, and go nowhere.
  const float* bias = nullptr;       ///< The router's, if any.
  float* logits = nullptr;           ///< [tokens, kRouterParts, logit_count], to sum and scale.
  float* factors = nullptr;          ///< [tokens]: the norm's.
  Choice* choices = nullptr;         ///< [tokens, active]
  int* counts = nullptr;             ///< [experts]. Zero between blocks.
  TokenTile* tiles = nullptr;
  int* tile_count = nullptr;
  int64_t* experts_used = nullptr;  ///< A running total of the routed experts with a token.

  __host__ __device__ int routed_experts() const { return load.experts - ends_with_shared; }
  __host__ __device__ int routed_choices() const { return load.active - ends_with_shared; }

  /// A narrow step moves no activations: every expert in use multiplies all of its tokens, which
  /// the tensor cores do for nothing, and only the chosen columns are read back.
  __host__ __device__ bool narrow() const { return load.tokens <= kNarrowTokens; }
  /// A lone token has a tile for each choice. The first product makes the choice itself, in every
  /// block, which is quicker than waiting for a kernel that does.
  __host__ __device__ bool lone() const {
    return load.tokens == 1 && routed_experts() <= kFewExperts;
  }
};

}  // namespace treadle::cuda
