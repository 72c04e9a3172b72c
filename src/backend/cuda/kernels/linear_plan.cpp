// Chooses the kernel and tile shape of each product. No choice made here changes a result.

#include <algorithm>

#include "backend/cuda/kernels/linear.h"
#include "base/integers.h"

namespace treadle::cuda {
namespace {

using enum LinearKernel;

/// The card keeps this much shared memory for each block.
constexpr int kReservedSharedBytes = 1024;
/// Left beside a host and its guest for the small kernels between them and the next host.
constexpr int kSmallKernelBytes = 7 * 1024;

/// Of the memory bus's peak, what fetching ahead may take. A 4-bit product is slow enough to leave
/// the next one more time.
double bus_share(bool int4) { return int4 ? 0.5 : 0.8; }

struct Shape {
  LinearKernel kernel;
  int warps;
  int tile_tokens;
  int resident = 1;  ///< Blocks on a multiprocessor.
};

int slab_bytes(const PackedMatrix& weights, const Shape& shape) {
  return shape.warps * weights.unit_bytes() + shape.tile_tokens * kSlabRowBytes;
}

/// The most shared memory that lets two blocks be on one multiprocessor.
int half_shared_bytes(const DeviceTraits& device) {
  return (device.shared_bytes - kReservedSharedBytes) / 2;
}

int shared_budget(const Shape& shape, Berth berth, const DeviceTraits& device) {
  if (shape.resident == 2) return half_shared_bytes(device);
  const bool large = shape.kernel == wgmma256 || (shape.kernel == wgmma64 && shape.warps > 4);
  if (large || !device.hopper) return device.shared_bytes;
  return half_shared_bytes(device) + (berth == Berth::host ? 1024 : -kSmallKernelBytes);
}

/// A warp takes a few hundred cycles to start a stage's copies, which is longer than some last.
int copiers(const Shape& shape) {
  if (shape.kernel == mma64 || shape.resident == 2) return 1;
  return shape.kernel == mma8 || shape.kernel == mma16 ||
                 (shape.kernel == wgmma64 && shape.warps > 4)
             ? 2
             : 4;
}

/// `token_tiles` is an upper bound.
LinearPlan size_plan(const PackedMatrix& weights, const Shape& shape, int token_tiles, Berth berth,
                     const DeviceTraits& device) {
  LinearPlan plan{.kernel = shape.kernel, .warps = shape.warps, .tile_tokens = shape.tile_tokens};
  const bool wgmma = shape.kernel == wgmma64 || shape.kernel == wgmma256;
  // Large products are held back by the L2 cache, of which a pair of blocks asks a third less.
  const int turns = ceil_div(weights.tiles, shape.warps) * token_tiles;
  plan.cluster = shape.kernel == wgmma256 && turns > device.multiprocessors ? 2 : 1;
  plan.tile_multiple = wgmma ? shape.warps * plan.cluster : bundle_tiles(weights.format);
  const bool int4 = weights.format == WeightFormat::affine && weights.codes == Codes::int4;
  plan.stage_slabs = stage_slabs(shape.kernel, weights.format, int4);
  // Swizzled groups of 8 tokens start on 1,024-byte boundaries.
  plan.stage_bytes = round_up(plan.stage_slabs * slab_bytes(weights, shape),
                              shape.tile_tokens >= 8 ? 1024 : kSlabRowBytes);
  plan.blocks = plan.cluster * std::min(ceil_div(weights.tiles, plan.tile_multiple) * token_tiles,
                                        device.multiprocessors * shape.resident / plan.cluster);
  plan.shared_bytes = shared_budget(shape, berth, device);
  plan.stages =
      std::min((plan.shared_bytes - kLinearSpareBytes) / plan.stage_bytes, kMaxLinearStages);
  plan.copiers = std::min(copiers(shape), plan.stages);
  plan.takes_guest = berth == Berth::host && plan.shared_bytes > half_shared_bytes(device) &&
                     plan.shared_bytes < device.shared_bytes;
  plan.pace = static_cast<int>(1024 * device.multiprocessors /
                               (bus_share(int4) * device.bytes_per_nanosecond));
  // Two guests would move into a multiprocessor that had no host.
  if (plan.takes_guest && !wgmma) plan.blocks = device.multiprocessors;
  return plan;
}

/// As many warps as take a multiprocessor's share of the tiles at once, or in equal turns.
int mma_warps(const PackedMatrix& weights, int token_tiles, const DeviceTraits& device) {
  const int bundle = bundle_tiles(weights.format);
  const int most = weights.format == WeightFormat::mxfp4 ? 3 : 4 / bundle;
  const int share = ceil_div(weights.tiles / bundle * token_tiles, device.multiprocessors);
  return bundle * ceil_div(share, ceil_div(share, most));
}

/// Cycles for a product on wgmma, from the limits of one multiprocessor.
double wgmma_cycles(const PackedMatrix& weights, int tokens, const Shape& shape,
                    const DeviceTraits& device) {
  constexpr double kBytesPerCycle = 46;  // From the L2 cache.
  constexpr double kSlabLatency = 130;
  constexpr double kTurnCycles = 1500;
  constexpr double kCyclesPerToken = 12;  // In the epilogue.
  const int turns = ceil_div(weights.tiles, shape.warps) * ceil_div(tokens, shape.tile_tokens);
  const double slab = std::max({shape.warps * shape.tile_tokens / 2.0,
                                slab_bytes(weights, shape) / kBytesPerCycle, kSlabLatency});
  return ceil_div(turns, device.multiprocessors) *
         (weights.slabs * slab + kTurnCycles + kCyclesPerToken * shape.tile_tokens);
}

Shape wgmma_shape(const PackedMatrix& weights, int tokens, const DeviceTraits& device) {
  constexpr Shape kShapes[] = {{wgmma256, 8, 256}, {wgmma256, 8, 192}, {wgmma256, 8, 128},
                               {wgmma256, 4, 128}, {wgmma64, 8, 64},   {wgmma64, 8, 48},
                               {wgmma64, 8, 32},   {wgmma64, 4, 64},   {wgmma64, 4, 48},
                               {wgmma64, 4, 32},   {wgmma64, 4, 16}};
  return std::ranges::min(kShapes, {}, [&](const Shape& shape) {
    return wgmma_cycles(weights, tokens, shape, device);
  });
}

LinearKernel mma_kernel_for(int tile_tokens) {
  return tile_tokens <= 8 ? mma8 : tile_tokens <= 16 ? mma16 : mma64;
}

}  // namespace

LinearPlan plan_linear(const PackedMatrix& weights, int tokens, Berth berth,
                       const DeviceTraits& device) {
  Shape shape{mma64, 8, 64};
  if (tokens <= 16) {
    shape = {mma_kernel_for(tokens), mma_warps(weights, 1, device), tokens};
  } else if (device.hopper) {
    shape = wgmma_shape(weights, tokens, device);
  }
  const int token_tiles = ceil_div(tokens, shape.tile_tokens);
  LinearPlan plan = size_plan(weights, shape, token_tiles, berth, device);
  plan.reads_weights_once = token_tiles == 1;
  // With more tokens the kernels between products use the bus themselves.
  if (tokens <= 2) plan.lookahead_bytes = 96 * 1024;
  // A larger matrix leaves the bus idle while it waits with a full ring, unless it looks ahead.
  plan.holds_bus = plan.lookahead_bytes > 0 ||
                   weights.bytes_each() <= int64_t{device.multiprocessors} * plan.shared_bytes;
  return plan;
}

int expert_tile_tokens(const ExpertLoad& load, const DeviceTraits& device) {
  if (load.tokens <= kNarrowTokens) return load.tokens;
  const int mean = load.tokens * load.active / load.experts;
  if (mean <= 6) return 16;
  return mean <= 48 || !device.hopper ? 64 : 256;
}

LinearPlan plan_experts(const PackedMatrix& weights, const ExpertLoad& load, Berth berth,
                        const DeviceTraits& device) {
  const int tile_tokens = expert_tile_tokens(load, device);
  const int token_tiles = most_expert_tiles(load, tile_tokens);
  Shape shape{mma64, 8, tile_tokens};
  if (tile_tokens <= 16) {
    shape = {mma_kernel_for(tile_tokens), mma_warps(weights, token_tiles, device), tile_tokens};
  } else if (device.hopper) {
    // Decoding packed weights for few tokens takes more warps than one block has.
    const bool doubles = tile_tokens <= 64 && weights.format != WeightFormat::bf16;
    shape = {tile_tokens <= 64 ? wgmma64 : wgmma256, 8, tile_tokens, doubles ? 2 : 1};
  }
  LinearPlan plan = size_plan(weights, shape, token_tiles, berth, device);
  plan.reads_weights_once = tile_tokens <= 64;
  // A lone token's packed experts take about as long to decode as to fetch, which leaves a guest
  // some of the bus.
  plan.holds_bus = load.tokens > 1 || weights.format == WeightFormat::bf16 || !plan.takes_guest;
  return plan;
}

}  // namespace treadle::cuda
