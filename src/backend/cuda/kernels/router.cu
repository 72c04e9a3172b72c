// The router's product. Its columns are dealt out in shares, each of which is one chain on the
// tensor cores, and a part is the sum of its shares in order. Both kernels keep to that, so they
// give the same bits.

#include "backend/cuda/kernels/kernel_names.h"
#include "backend/cuda/kernels/norm_factor.cuh"
#include "backend/cuda/kernels/routing.h"
#include "backend/cuda/kernels/stamped.cuh"

namespace treadle::cuda {
namespace {

using Arguments = Stamped<RouterParams>;

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kPartShares = 8;
/// A share takes this many slabs in every kRoundSlabs.
constexpr int kShareSlabs = 2;
constexpr int kRoundSlabs = kRouterParts * kPartShares * kShareSlabs;

__device__ inline int first_slab(int share) {
  return (blockIdx.z * kPartShares + share) * kShareSlabs;
}

/// A lane's weights in a share's slabs from `first` on. Past the matrix they are zeros.
struct ShareWeights {
  uint4 fragments[kShareSlabs][4] = {};

  __device__ ShareWeights(const PackedMatrix& weights, int tile, int first) {
#pragma unroll
    for (int i = 0; i < 4 * kShareSlabs; ++i) {
      if (tile >= weights.tiles || first + i / 4 >= weights.slabs) break;
      const std::byte* unit = weights.unit<WeightFormat::bf16>(tile, first + i / 4);
      fragments[i / 4][i % 4] =
          __ldcg(reinterpret_cast<const uint4*>(unit) + i % 4 * 32 + lane_id());
    }
  }

  /// Takes the inputs for half `index` of those slabs.
  __device__ void multiply(float* sums, int index, const uint4& inputs) const {
    const uint4* pair = &fragments[index / 2][index % 2 * 2];
    mma(sums, pair[0], inputs.x, inputs.y);
    mma(sums, pair[1], inputs.z, inputs.w);
  }
};

__device__ inline void store_logit(const RouterParams& p, int token, int row, float sum) {
  const Routing& routing = p.routing;
  if (token >= routing.load.tokens || row >= routing.logit_count) return;
  routing.logits[(token * kRouterParts + blockIdx.z) * routing.logit_count + row] = sum;
}

/// The work of a grid's last row of blocks.
template <int kTokens>
__device__ inline void store_factors(const RouterParams& p) {
  if (blockIdx.z > 0) return;
  wait_for_inputs();
  const int tokens = p.routing.load.tokens;
  for (int i = threadIdx.x / 8; i < kTokens; i += kThreads / 8) {
    const int token = blockIdx.x * kTokens + i;
    const float factor = norm_factor(p.norm, min(token, tokens - 1));
    if (token < tokens && threadIdx.x % 8 == 0) p.routing.factors[token] = factor;
  }
}

constexpr int kFewTokens = kThreads / kTileRows;

/// A block takes one part of one tile of logits, and a warp takes a share.
__global__ __launch_bounds__(kThreads, 3) void score_few(const __grid_constant__ Arguments p) {
  static_assert(kWarps == kPartShares);
  constexpr int kGroups = kFewTokens / 8;
  constexpr int kHalves = 2 * kShareSlabs;
  __shared__ float2 shares[kPartShares][kFewTokens][kTileRows / 2];
  start_next_kernel();
  if (blockIdx.y + 1 == gridDim.y) return store_factors<kFewTokens>(p);
  const int lane = lane_id();
  const int share = warp_id();
  const int first_token = blockIdx.x * kFewTokens;
  const int tokens = p.routing.load.tokens - first_token;

  float sums[kGroups][4] = {};
  for (int slab = first_slab(share); slab < kRoundSlabs || slab < p.weights.slabs;
       slab += kRoundSlabs) {
    const ShareWeights weights(p.weights, blockIdx.y, slab);
    if (slab < kRoundSlabs) begin_work(blockIdx.z == 0 ? p.stamp : nullptr);
    uint4 inputs[kGroups][kHalves] = {};
#pragma unroll
    for (int i = 0; i < kGroups * kHalves; ++i) {
      const int token = i / kHalves * 8 + lane / 4;
      const int column = slab * kSlabColumns + i % kHalves * 32 + lane % 4 * 8;
      if (token < tokens && column < p.weights.columns()) {
        inputs[i / kHalves][i % kHalves] =
            __ldcg(reinterpret_cast<const uint4*>(p.input.at(first_token + token, column)));
      }
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group * 8 >= tokens) break;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        weights.multiply(sums[group], half, transpose_in_quad(inputs[group][half]));
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kGroups; ++i) {
    shares[share][i / 2 * 8 + lane % 4 * 2 + i % 2][lane / 4] = {sums[i / 2][i % 2],
                                                                 sums[i / 2][2 + i % 2]};
  }
  __syncthreads();
  float sum = 0;
#pragma unroll
  for (const auto& each : shares) sum += reinterpret_cast<const float*>(each)[threadIdx.x];
  store_logit(p, first_token + threadIdx.x / kTileRows,
              blockIdx.y * kTileRows + threadIdx.x % kTileRows, sum);
}

constexpr int kManyTokens = 64;

/// A block takes one part of several tiles, which share its inputs, and a warp takes a tile.
__global__ __launch_bounds__(kThreads, 2) void score_many(const __grid_constant__ Arguments p) {
  constexpr int kGroups = kManyTokens / 8;
  constexpr int kSlabBytes = kManyTokens * kSlabRowBytes;
  __shared__ __align__(128) std::byte shared[kShareSlabs * kSlabBytes];
  start_next_kernel();
  if (blockIdx.y + 1 == gridDim.y) return store_factors<kManyTokens>(p);
  const int lane = lane_id();
  const int tile = blockIdx.y * kWarps + warp_id();
  const int first_token = blockIdx.x * kManyTokens;
  const int real_bytes = (p.routing.load.tokens - first_token) * kSlabRowBytes;
  const uint32_t inputs = __cvta_generic_to_shared(shared);
  const uint32_t own_row = lane % 8 * kSlabRowBytes + (lane / 8 ^ lane % 8) * 16;
  begin_work(blockIdx.z == 0 ? p.stamp : nullptr);

  float totals[4 * kGroups] = {};
  for (int share = 0; share < kPartShares; ++share) {
    float sums[4 * kGroups] = {};
    for (int slab = first_slab(share); slab < p.weights.slabs; slab += kRoundSlabs) {
      __syncthreads();
#pragma unroll
      for (int first = 0; first < kShareSlabs * kSlabBytes; first += 16 * kThreads) {
        const int own_slab = slab + first / kSlabBytes;
        const int offset = first % kSlabBytes + 16 * threadIdx.x;
        const bool real = own_slab < p.weights.slabs && offset < real_bytes;
        const Bf16* from = p.input.at(first_token, own_slab * kSlabColumns) + offset / 2;
        copy_async<16>(inputs + first + 16 * threadIdx.x, real ? from : p.input.data, real);
      }
      commit_copies();
      const ShareWeights weights(p.weights, tile, slab);
      wait_for_copies<0>();
      __syncthreads();
#pragma unroll
      for (int i = 0; i < 2 * kShareSlabs * kGroups; ++i) {
        const int half = i / kGroups;
        const uint32_t group = inputs + half / 2 * kSlabBytes + i % kGroups * 8 * kSlabRowBytes;
        weights.multiply(sums + i % kGroups * 4, half,
                         load_matrices(group + (own_row ^ half % 2 * 64)));
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) totals[i] += sums[i];
  }
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) {
    store_logit(p, first_token + i / 4 * 8 + lane % 4 * 2 + i % 2,
                tile * kTileRows + lane / 4 * 2 + i / 2 % 2, totals[i]);
  }
}

}  // namespace

void run_router(Queue& queue, const RouterParams& params) {
  constexpr int kMostFewBlocks = 512;
  const ExpertLoad& load = params.routing.load;
  const int tiles = ceil_div(params.routing.logit_count, kTileRows);
  const dim3 few(ceil_div(load.tokens, kFewTokens), tiles + 1, kRouterParts);
  const dim3 many(ceil_div(load.tokens, kManyTokens), ceil_div(tiles, kWarps) + 1, kRouterParts);
  const bool is_few = few.x * tiles <= kMostFewBlocks;
  launch(queue, kernel_names::kRouter, is_few ? score_few : score_many,
         {is_few ? few : many, kThreads}, params);
}

}  // namespace treadle::cuda
