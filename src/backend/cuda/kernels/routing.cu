#include "backend/cuda/kernels/routing.h"

#include <cub/block/block_scan.cuh>

#include "backend/cuda/kernels/expert_choice.cuh"
#include "backend/cuda/kernels/residual.cuh"
#include "backend/cuda/kernels/stamped.cuh"
#include "base/integers.h"

namespace treadle::cuda {
namespace {

constexpr int kChoiceWarps = 8;

/// Gives each expert in use a tile that holds all the tokens.
__device__ inline void place_narrow(const Routing& routing, Choice choice, bool chooses,
                                    unsigned* in_use) {
  const auto [tokens, experts, active] = routing.load;
  const int token = threadIdx.x / 32;
  if (chooses) atomicOr(in_use + choice.expert / 32, 1U << choice.expert % 32);
  __syncthreads();
  if (!chooses) return;
  int tile = __popc(in_use[choice.expert / 32] & ((1U << choice.expert % 32) - 1));
  int used = 0;
  for (int word = 0; word * 32 < experts; ++word) {
    if (word == choice.expert / 32) tile += used;
    used += __popc(in_use[word]);
  }
  choice.column = tile * tokens + token;
  routing.choices[token * active + lane_id()] = choice;
  routing.tiles[tile] = {choice.expert, tile * tokens, tokens};
  if (threadIdx.x == 0) {
    *routing.tile_count = used;
    count_experts_used(routing, used);
  }
}

/// A warp for each token.
template <int kExperts>
__global__ __launch_bounds__(32 * kChoiceWarps) void choose(
    const __grid_constant__ Stamped<Routing> routing) {
  __shared__ unsigned in_use[kMaxExperts / 32];
  static_assert(kChoiceWarps >= kNarrowTokens);
  start_next_kernel();
  const int warp = warp_id();
  const int token = blockIdx.x * kChoiceWarps + warp;
  const bool live = token < *routing.live_tokens;
  if (threadIdx.x < kMaxExperts / 32) in_use[threadIdx.x] = 0;
  const ExpertChooser<kExperts> chooser(routing);
  __syncthreads();
  begin_work(routing.stamp);

  Choice choice = live ? chooser.weigh(chooser.choose(token)) : Choice{};
  const bool chooses = live && lane_id() < routing.load.active;
  if (routing.narrow()) return place_narrow(routing, choice, chooses, in_use);
  if (!chooses) return;
  // For now its rank among the expert's tokens. Their order changes no result.
  choice.column = atomicAdd(routing.counts + choice.expert, 1);
  routing.choices[token * routing.load.active + lane_id()] = choice;
}

constexpr int kDispatchThreads = kMaxExperts;
constexpr int kDispatchTokens = 4;

/// Where an expert's columns and tiles start, and the experts in use before it.
struct ExpertStart {
  int column, tile, used;

  __device__ ExpertStart operator+(const ExpertStart& other) const {
    return {column + other.column, tile + other.tile, used + other.used};
  }
};

__global__ __launch_bounds__(kDispatchThreads) void dispatch(
    const __grid_constant__ Stamped<DispatchParams> p) {
  using Scan = cub::BlockScan<ExpertStart, kDispatchThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan;
  __shared__ int first_columns[kMaxExperts];
  __shared__ int columns[kDispatchTokens * kMaxActiveExperts];
  start_next_kernel();
  const Routing& routing = p.routing;
  const int active = routing.load.active;
  const int first_token = blockIdx.x * kDispatchTokens;
  const int tokens = min(kDispatchTokens, *routing.live_tokens - first_token);
  begin_work(p.stamp);

  const int expert = threadIdx.x;
  const int count = expert < routing.load.experts ? __ldcg(routing.counts + expert) : 0;
  const bool places = int(threadIdx.x) < tokens * active;
  Choice* own_choice = routing.choices + first_token * active + threadIdx.x;
  const Choice choice = places ? load_fresh(own_choice) : Choice{};
  const float factor = places ? __ldcg(routing.factors + first_token + threadIdx.x / active) : 0;
  uint4 pieces[kDispatchTokens];
  const auto load_pieces = [&](int column) {
#pragma unroll
    for (int i = 0; i < kDispatchTokens; ++i) {
      if (i >= tokens || column >= p.width) break;
      pieces[i] = __ldcg(reinterpret_cast<const uint4*>(p.input.at(first_token + i, column)));
    }
  };
  load_pieces(threadIdx.x * 8);

  const ExpertStart own{round_up(count, 8), ceil_div(count, p.tile_tokens), count > 0};
  ExpertStart start, total;
  Scan(scan).ExclusiveScan(own, start, ExpertStart{}, ::cuda::std::plus<>(), total);
  first_columns[expert] = start.column;
  if (blockIdx.x == 0) {
    for (int i = 0; i < own.tile; ++i) {
      routing.tiles[start.tile + i] = {expert, start.column + i * p.tile_tokens,
                                       min(p.tile_tokens, count - i * p.tile_tokens)};
    }
    if (expert == 0) {
      *routing.tile_count = total.tile;
      count_experts_used(routing, total.used);
    }
  }
  __syncthreads();

  if (places) {
    const int column = choice.column + first_columns[choice.expert];
    own_choice->column = columns[threadIdx.x] = column;
    p.sorted_factors[column] = factor;
  }
  __syncthreads();

  for (int column = threadIdx.x * 8; column < p.width;
       load_pieces(column += kDispatchThreads * 8)) {
#pragma unroll
    for (int i = 0; i < kDispatchTokens; ++i) {
      for (int copy = 0; i < tokens && copy < active; ++copy) {
        *reinterpret_cast<uint4*>(p.sorted.at(columns[i * active + copy], column)) = pieces[i];
      }
    }
  }
}

constexpr int kCombineThreads = 128;

__device__ inline float shared_weight(const Routing& routing, int token) {
  const int row = routing.routed_experts();
  if (row == routing.logit_count) return 1;
  float sum = 0;
#pragma unroll
  for (int part = 0; part < kRouterParts; ++part) {
    sum += __ldcg(routing.logits + (token * kRouterParts + part) * routing.logit_count + row);
  }
  const float bias = routing.bias != nullptr ? routing.bias[row] : 0;
  return sigmoid(fmaf(sum, __ldcg(routing.factors + token), bias));
}

/// Starts after the first product has, so all but the experts' outputs are ready at once.
template <int kBatch, bool kShares>
__global__ __launch_bounds__(
    kCombineThreads, kBatch == 4 ? 8
                     : kShares   ? 4
                               : 5) void combine(const __grid_constant__ Stamped<CombineParams> p) {
  start_next_kernel();
  const Routing& routing = p.routing;
  const int token = blockIdx.x;
  const int column = (blockIdx.y * kCombineThreads + threadIdx.x) * 8;
  const int width = p.residual.width;
  if (token == 0 && blockIdx.y == 0) {
    for (int e = threadIdx.x; e < routing.load.experts; e += kCombineThreads) routing.counts[e] = 0;
    if (threadIdx.x == 0 && p.report != nullptr) *p.report = __ldcg(routing.experts_used);
  }
  if (token >= *routing.live_tokens || column >= width) return;

  const Octet norm_weight = Octet::load(p.residual.norm_weight + column);
  const int64_t own = int64_t{token} * width + column;
  Octet sum = p.sums == nullptr ? Octet::load(p.residual.values + own) : Octet{};
  const Choice* choices = routing.choices + token * routing.load.active;
  const int routed = routing.routed_choices();
  const auto output = [&](int own_column) {
    return reinterpret_cast<const uint4*>(p.outputs + int64_t{own_column} * width + column);
  };
  const uint4* shared = routing.ends_with_shared ? output(load_fresh(choices + routed).column)
                                                 : reinterpret_cast<const uint4*>(p.shared + own);
  const float weight_of_shared = kShares ? shared_weight(routing, token) : 0;
  uint4 shared_output{};
  for (int first = 0; first < routed; first += kBatch) {
    int columns[kBatch];
    float weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Choice choice = load_fresh(choices + min(first + i, routed - 1));
      columns[i] = choice.column;
      weights[i] = first + i < routed ? choice.weight : 0;
      if (p.scales != nullptr) weights[i] *= p.scales[choice.expert];
    }
    if (first == 0) begin_work(p.stamp);
    if (kShares && first == 0) shared_output = __ldcg(shared);
    uint4 outputs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) outputs[i] = __ldcg(output(columns[i]));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sum.add(Octet::widen(outputs[i]), weights[i]);
  }
  if (kShares) sum.add(Octet::widen(shared_output), weight_of_shared);
  if (p.sums != nullptr) return sum.store(p.sums + own);
  store_residual(p.residual, token, column, sum, norm_weight);
}

}  // namespace

void run_choice(Queue& queue, const Routing& routing) {
  if (routing.lone()) return;
  launch(queue, "expert choice",
         routing.routed_experts() <= kFewExperts ? choose<kFewExperts> : choose<kMaxExperts>,
         {dim3(ceil_div(routing.load.tokens, kChoiceWarps)), 32 * kChoiceWarps}, routing);
}

void run_dispatch(Queue& queue, const DispatchParams& params) {
  const dim3 grid(ceil_div(params.routing.load.tokens, kDispatchTokens));
  launch(queue, "dispatch", dispatch, {grid, kDispatchThreads}, params);
}

void run_combine(Queue& queue, const CombineParams& params) {
  const dim3 grid(params.routing.load.tokens, ceil_div(params.residual.width, 8 * kCombineThreads));
  const bool shares = params.routing.ends_with_shared || params.shared != nullptr;
  const auto kernel = shares                            ? combine<8, true>
                      : params.routing.load.active <= 4 ? combine<4, false>
                                                        : combine<8, false>;
  launch(queue, "combine", kernel, {grid, kCombineThreads}, params);
}

}  // namespace treadle::cuda
