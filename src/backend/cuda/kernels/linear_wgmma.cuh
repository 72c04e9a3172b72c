#pragma once

// Products on Hopper's wgmma, for prefill and large batches. Weights pass through registers, which
// is where a packed format is decoded.

#include "backend/cuda/kernels/epilogue.cuh"
#include "backend/cuda/kernels/linear_pipeline.cuh"
#include "backend/cuda/kernels/weight_formats.cuh"
#include "backend/cuda/kernels/wgmma.cuh"

namespace treadle::cuda {

/// Each slab's weights are decoded while the tensor cores work on the one before. They are drained
/// after every second slab: the assembler cannot keep products in flight around this loop.
template <class Unit, int kTokens, int kSlabs>
__device__ __forceinline__ void multiply_tile(float* sums, const LinearArguments& arguments,
                                              StageRing& ring, int warp) {
  const auto load = [&](uint4(&weights)[4], int slab) {
    if (slab == 0) ring.wait_until_full();
    const PackedMatrix& matrix = arguments.params.weights;
    const Unit unit(ring.unit<Unit::kFormat>(Unit::bytes(matrix), warp, slab), matrix);
#pragma unroll
    for (int k = 0; k < 4; ++k) weights[k] = unit[k];
    pin(weights);
  };
  const auto multiply = [&](const uint4(&weights)[4], int slab) {
    const uint64_t inputs = describe_operand(ring.activations(slab));
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < 4; ++k) wgmma<kTokens>(sums, weights[k], advance_operand(inputs, 32 * k));
    wgmma_commit();
  };
  const auto leave_stage = [&] {
    const uint32_t empty_barrier = ring.empty_barrier();
    ring.advance();
    return empty_barrier;
  };
  const auto drain = [&](uint32_t empty_barrier) {
    wgmma_wait();
    pin<kTokens / 2>(sums);
    ring.release(empty_barrier);
  };

  uint4 even[4];
  uint4 odd[4];
  load(even, 0);
  pin<kTokens / 2>(sums);
  int left = arguments.params.weights.slabs;
#pragma unroll 1
  for (; left >= 2; left -= 2) {
    multiply(even, 0);
    const uint32_t first = kSlabs == 1 ? leave_stage() : 0;
    load(odd, kSlabs - 1);
    multiply(odd, kSlabs - 1);
    const uint32_t second = leave_stage();
    wgmma_wait<1>();
    if constexpr (kSlabs == 1) ring.release(first);
    if (left > 2) load(even, 0);
    drain(second);
  }
  if (left == 1) {
    multiply(even, 0);
    drain(leave_stage());
  }
}

/// An expert's last tile is often nearly empty, so only the quarters in use are multiplied.
template <int kTokens, int kSlabs>
struct QuarterMultiplier {
  float* sums;
  const LinearArguments& arguments;
  StageRing& ring;
  int warp;
  int tokens;

  template <class Unit>
  __device__ __forceinline__ void operator()(std::type_identity<Unit>) const {
    constexpr int kQuarter = kTokens / 4;
    if (tokens > 3 * kQuarter) {
      multiply_tile<Unit, 4 * kQuarter, kSlabs>(sums, arguments, ring, warp);
    } else if (tokens > 2 * kQuarter) {
      multiply_tile<Unit, 3 * kQuarter, kSlabs>(sums, arguments, ring, warp);
    } else if (tokens > kQuarter) {
      multiply_tile<Unit, 2 * kQuarter, kSlabs>(sums, arguments, ring, warp);
    } else {
      multiply_tile<Unit, kQuarter, kSlabs>(sums, arguments, ring, warp);
    }
  }
};

template <WeightFormat kFormat, int kTokens>
__global__ __launch_bounds__(kTokens > 64 ? 384 : 320, kTokens > 64 ? 1 : 2) void linear_wgmma(
    const __grid_constant__ LinearArguments arguments) {
  if constexpr (!kCompilingForHopper) __trap();
  constexpr bool kLarge = kTokens > 64;
  constexpr int kSlabs =
      stage_slabs(kLarge ? LinearKernel::wgmma256 : LinearKernel::wgmma64, kFormat, false);
  const int cluster = kLarge && arguments.plan.cluster > 1 ? 2 : 1;
  StageRing ring(arguments.plan, cluster);
  ring.initialize<true>();
  const int warp = warp_id();
  if (const int rank = warp - arguments.plan.warps; rank >= 0) {
    if constexpr (kLarge) release_registers<56>();
    if (rank < arguments.plan.copiers) {
      fill_stages<kFormat, true>(arguments, {arguments, cluster, false}, ring, rank);
    }
    if (cluster > 1) sync_cluster();
  } else {
    if constexpr (kLarge) claim_registers<224>();
    const LinearSchedule schedule(arguments, cluster, /*may_choose=*/false);
    // If this became a call, the sums would be in memory.
    const auto take_turn = [&](int tile, const TokenTile& tokens) __attribute__((always_inline)) {
      if (kLarge && kFormat != WeightFormat::mxfp4)
        prefetch_residual(arguments.params, tile, tokens);
      float sums[kTokens / 2] = {};
      with_unit<kFormat>(arguments.params.weights, QuarterMultiplier<kTokens, kSlabs>{
                                                       sums, arguments, ring, warp, tokens.count});
      finish_tile<kFormat, kLarge ? 3 : 1>(arguments.params, tile, tokens, sums);
    };
    for_each_turn(arguments, schedule, ring, warp, take_turn);
    // A block must outlast the other's arrivals at its barriers.
    if (cluster > 1) sync_cluster();
  }
}

template <WeightFormat kFormat>
LinearEntry wgmma_kernel(LinearKernel kernel) {
  return kernel == LinearKernel::wgmma64 ? linear_wgmma<kFormat, 64> : linear_wgmma<kFormat, 256>;
}

}  // namespace treadle::cuda
