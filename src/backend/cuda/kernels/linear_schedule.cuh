#pragma once

// Which block multiplies which tiles.

#include "backend/cuda/kernels/expert_choice.cuh"
#include "backend/cuda/kernels/linear.h"
#include "backend/cuda/kernels/stamped.cuh"
#include "base/integers.h"

namespace treadle::cuda {

struct PlannedLinear {
  LinearParams params;
  LinearPlan plan;
};

using LinearArguments = Stamped<PlannedLinear>;

/// 16 words of shared memory, for the tokens' norm factors or a lone token's experts.
__device__ inline uint32_t spare_words(const LinearPlan& plan) {
  return dynamic_shared() + plan.stages * plan.stage_bytes + kLinearBarrierBytes + 16;
}

/// One block's turn: at most `plan.warps` tiles of weights, times one tile of tokens.
struct LinearWork {
  int first_tile;
  int tiles;
  TokenTile tokens;
};

/// A warp's way through its block's turns. The rows are cut into as many groups as keep every
/// cluster busy in the fewest rounds. Making one waits for the tiles, if they are awaited.
class LinearSchedule {
 public:
  /// `cluster` and `may_choose` are constants wherever a kernel allows.
  __device__ LinearSchedule(const LinearArguments& arguments, int cluster, bool may_choose)
      : p_(arguments.params),
        plan_(arguments.plan),
        cluster_(cluster),
        index_(blockIdx.x / cluster) {
    const Routing& routing = p_.routing;
    const bool lone = may_choose && routing.lone();
    if (routing.tiles == nullptr || lone) {
      token_tiles_ = lone ? routing.load.active : ceil_div(p_.tokens, plan_.tile_tokens);
    } else {
      if (p_.awaits_tiles) wait_for_inputs();
      own_tile_ = load_fresh(routing.tiles + lane_id());
      token_tiles_ = __ldcg(routing.tile_count);
    }
    const unsigned fewest = ceil_div(p_.weights.tiles, plan_.warps * cluster);
    const unsigned rounds = ceil_div(fewest * token_tiles_, clusters());
    multiples_ = ceil_div(p_.weights.tiles, plan_.tile_multiple);
    row_groups_ = min(multiples_, rounds * clusters() / token_tiles_);
    locate();
    if (lone) own_tile_ = p_.awaits_tiles ? choose_tile() : load_fresh(routing.tiles + lane_id());
  }

  __device__ bool done() const { return index_ >= row_groups_ * token_tiles_; }
  __device__ bool first() const { return index_ < clusters(); }
  __device__ bool last() const { return index_ + clusters() >= row_groups_ * token_tiles_; }
  __device__ LinearWork work() const { return {first_tile_, tiles_, tokens()}; }

  __device__ void advance() {
    index_ += clusters();
    if (!done()) locate();
  }

 private:
  __device__ unsigned clusters() const { return gridDim.x / cluster_; }

  /// Blocks that run together share a band of token tiles, so both operands stay in the L2 cache.
  __device__ void locate() {
    constexpr unsigned kBand = 8;
    const unsigned band_size = kBand * row_groups_;
    const unsigned band_first = index_ / band_size * kBand;
    const unsigned band_tiles = min(kBand, token_tiles_ - band_first);
    const unsigned group = index_ % band_size / band_tiles;
    token_tile_ = band_first + index_ % band_size % band_tiles;
    first_tile_ = group_start(group) + blockIdx.x % cluster_ * plan_.warps;
    const int end = min(group_start(group + 1), p_.weights.tiles);
    tiles_ = max(0, min(end - first_tile_, plan_.warps));
  }

  __device__ int group_start(unsigned group) const {
    return group * multiples_ / row_groups_ * plan_.tile_multiple;
  }

  __device__ TokenTile tokens() const {
    if (p_.routing.tiles == nullptr) {
      const int first = token_tile_ * plan_.tile_tokens;
      return {0, first, min(plan_.tile_tokens, p_.tokens - first)};
    }
    if (token_tile_ >= kTilesReadAtOnce) return load_fresh(p_.routing.tiles + token_tile_);
    return {__shfl_sync(kAllLanes, own_tile_.matrix, token_tile_),
            __shfl_sync(kAllLanes, own_tile_.first, token_tile_),
            __shfl_sync(kAllLanes, own_tile_.count, token_tile_)};
  }

  /// Called by the whole block. Its first warp chooses, and in the first block also writes the
  /// choice down for the kernels that follow, before it starts them.
  __device__ TokenTile choose_tile() const {
    const Routing& routing = p_.routing;
    const int lane = lane_id();
    const uint32_t shared = spare_words(plan_) + lane % kMaxActiveExperts * sizeof(int);
    if (warp_id() > 0) {
      wait_for_inputs();
      meet(1, blockDim.x);
      return {static_cast<int>(load_shared_word(shared)), lane, 1};
    }
    const ExpertChooser<kFewExperts> chooser(routing);
    wait_for_inputs();
    Choice choice = chooser.choose(0);
    if (lane < kMaxActiveExperts) store_shared_word(shared, choice.expert);
    meet(1, blockDim.x);
    choice.column = lane;
    const TokenTile tile{choice.expert, lane, 1};
    if (blockIdx.x == 0) {
      choice = chooser.weigh(choice);
      if (lane < routing.load.active) {
        routing.choices[lane] = choice;
        routing.tiles[lane] = tile;
      }
      if (lane == 0) count_experts_used(routing, routing.load.active);
      __threadfence();
      __syncwarp();
    }
    return tile;
  }

  const LinearParams& p_;
  const LinearPlan& plan_;
  unsigned cluster_;
  unsigned index_;
  TokenTile own_tile_;
  unsigned token_tiles_;
  unsigned multiples_;
  unsigned row_groups_;
  int token_tile_;
  int first_tile_;
  int tiles_;
};

}  // namespace treadle::cuda
