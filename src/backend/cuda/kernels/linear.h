#pragma once

// Every matrix product of the forward pass but the router's. Weights are the tensor cores' wide
// operand and tokens the narrow one. Each output is one chain of products along K, never split, so
// its bits are the same whichever kernel and tile shape computes it.

#include "backend/cuda/kernels/routes.h"
#include "backend/cuda/runtime/device.h"
#include "backend/cuda/runtime/queue.h"

namespace treadle::cuda {

/// What becomes of a product's outputs, after the norm's factor and the bias.
enum class Epilogue {
  store,       ///< To `floats`.
  store_bf16,  ///< To `panel`.
  gate,        ///< Pairs of rows go through `activation`, to `panel`.
  residual,    ///< Added to `residual`.
  heads,       ///< RoPE, then to the queries and the cache.
  queries,     ///< What a kernel makes of `heads` for the tiles that are not cached.
};

struct Activation {
  float alpha = 1;
  float clamp = 0;
  float up_offset = 0;
  float cubic = 0;  ///< The sigmoid takes alpha * g + cubic * g^3, as in GELU.
};

/// Rows are query heads, key heads, then value heads. Within a query or key head the two halves
/// are interleaved, and stay so in the cache: their dot product does not mind.
struct HeadOutputs {
  Bf16* queries = nullptr;  ///< [tokens, query_rows]
  int query_rows = 0;
  int key_rows = 0;
  int head_shift = 0;             ///< The head size is 2^head_shift.
  const float2* turns = nullptr;  ///< [tokens, head size / 2] cosines and sines.
  const int* places = nullptr;    ///< [tokens] in the cache.
  KvView cache;
};

/// Products that share a multiprocessor take the memory bus in turn. If one fetched ahead while the
/// one before it still had weights to fetch, it would only hold that one up.
struct BusTurn {
  static constexpr int kMostMultiprocessors = 256;
  static constexpr int kMarks = 2 * kMostMultiprocessors;

  int* marks =
      nullptr;     ///< [number % 2, multiprocessor]: the number of a product that is fetching.
  int number = 0;  ///< Of this product in its pass, from 2.
};

/// Evenly spaced runs of a later product's weights, to bring into the L2 cache.
struct Prefetch {
  const std::byte* first = nullptr;
  int64_t stride = 0;
  int run_bytes = 0;
  int runs = 0;
};

/// What a product of few tokens fetches for others, at times when the memory bus would idle.
struct IdleWork {
  Prefetch while_waiting;  ///< For the kernel ahead to end.
  Prefetch at_the_end;  ///< After its own last copy. It cannot end before it has asked for these.
};

struct LinearParams {
  PackedMatrix weights;
  const float* bias = nullptr;  ///< [matrices, rows], if any.
  Panel input;
  Bf16* reordered_input = nullptr;  ///< Scratch as large, if the weights have an `input_order`.
  IdleWork idle_work;
  BusTurn bus;

  /// A plain product takes `tokens` tokens. One over experts takes the tiles of `routing`.
  int tokens = 0;
  Routing routing;
  /// The tiles come from the kernel just ahead, so nothing can be fetched until it ends.
  bool awaits_tiles = false;

  /// Each token's factor: from `norm` if that is set, else from `factors` if set, else 1. With
  /// `norm`, `factors` is scratch. `residual` takes no factor.
  NormInput norm;
  float* factors = nullptr;
  int factor_mask = -1;  ///< Picks a tile's first entry of `factors`, from its first column.

  Epilogue epilogue = Epilogue::store;
  float* floats = nullptr;  ///< [tokens, rows]
  Panel panel;
  Activation activation;
  Residual residual;
  HeadOutputs heads;
};

enum class LinearKernel {
  mma8,     ///< mma.sync, up to 8 tokens a tile.
  mma16,    ///< Up to 16.
  mma64,    ///< Up to 64, for cards without wgmma.
  wgmma64,  ///< Two blocks to a multiprocessor.
  wgmma256,
};

/// A block has `warps` that each multiply one tile of the weights, and `copiers` that feed them.
struct LinearPlan {
  LinearKernel kernel = LinearKernel::mma8;
  int warps = 0;
  int copiers = 0;        ///< No more than `stages`, which they fill in rotation.
  int tile_multiple = 0;  ///< A block's turn takes a multiple of this many tiles.
  int tile_tokens = 0;
  int stage_slabs = 0;
  int stage_bytes = 0;
  int stages = 0;
  int blocks = 0;
  int cluster = 1;  ///< Blocks that take the same tokens, and fetch a share of them for all.
  int shared_bytes = 0;
  int pace = 0;             ///< Nanoseconds for each kilobyte that a block of `mma8` fetches ahead.
  int lookahead_bytes = 0;  ///< The most of those that may go past its ring, into the L2 cache.
  int zero = 0;             ///< For dependencies that the compiler must not see through.
  bool reads_weights_once = false;
  bool takes_guest = false;
  bool holds_bus = false;  ///< The next product waits for its BusTurn.
};

/// Slabs to a stage. The kernels unroll over them.
__host__ __device__ constexpr int stage_slabs(LinearKernel kernel, WeightFormat format, bool int4) {
  using enum LinearKernel;
  if (kernel == mma8) return int4 ? 8 : 4;
  if (kernel == mma16 && int4) return 4;
  return kernel == mma16 || (kernel == wgmma64 && format != WeightFormat::bf16) ? 2 : 1;
}

inline constexpr int kMaxLinearStages = 16;
/// After the stages come two barriers for each, then one more and 16 words that it may guard.
inline constexpr int kLinearBarrierBytes = 2 * kMaxLinearStages * sizeof(uint64_t);
inline constexpr int kLinearSpareBytes = kLinearBarrierBytes + 128;

/// A kernel is placed while the ones ahead still run, and two of its blocks on one multiprocessor
/// would take twice as long. So a host takes over half of the shared memory, which spreads it, and
/// a guest takes the rest: it directly follows a host, and fills its ring while the host runs.
enum class Berth { host, guest };

LinearPlan plan_linear(const PackedMatrix& weights, int tokens, Berth berth,
                       const DeviceTraits& device);

/// The most tokens in a TokenTile, which both matrices of an expert must agree on.
int expert_tile_tokens(const ExpertLoad& load, const DeviceTraits& device);
LinearPlan plan_experts(const PackedMatrix& weights, const ExpertLoad& load, Berth berth,
                        const DeviceTraits& device);

void run_linear(Queue& queue, const char* name, const LinearPlan& plan, LinearParams params);

}  // namespace treadle::cuda
