#pragma once

// Products on mma.sync. A warp needs only 16 rows, so even a small matrix spreads over the whole
// card: these kernels serve decoding, and everything on cards without wgmma.

#include "backend/cuda/kernels/epilogue.cuh"
#include "backend/cuda/kernels/linear_pipeline.cuh"
#include "backend/cuda/kernels/norm_factor.cuh"
#include "backend/cuda/kernels/weight_formats.cuh"

namespace treadle::cuda {

/// A lane's operands for one slab.
template <class Unit, int kTokens>
class Operands {
 public:
  __device__ Operands(const LinearArguments& arguments, const StageRing& ring, int warp, int slab)
      : weights_(ring.unit<Unit::kFormat>(Unit::bytes(arguments.params.weights), warp, slab),
                 arguments.params.weights) {
    // With fewer than 8 tokens, the spare columns repeat them.
    const int token = lane_id() & (min(arguments.plan.tile_tokens, 8) - 1);
    const uint32_t offset = token * kSlabRowBytes + (lane_id() / 8 ^ token) * 16;
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      inputs_[i / 2][i % 2] =
          load_matrices(ring.activations(slab) + i / 2 * 1024 + (offset ^ i % 2 * 64));
    }
  }

  __device__ void multiply(float* sums) const {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const uint4 a = weights_[k];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint4& b = inputs_[group][k / 2];
        mma(sums + 4 * group, a, k % 2 ? b.z : b.x, k % 2 ? b.w : b.y);
      }
    }
  }

  /// A word that depends on these operands, and through the sums on all before them.
  __device__ uint32_t reads(const float* sums) const {
    uint32_t word = weights_.reads();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      word ^= inputs_[group][0].x ^ inputs_[group][1].x ^ __float_as_uint(sums[4 * group]);
    }
    return word;
  }

 private:
  static constexpr int kGroups = kTokens / 8;

  Unit weights_;
  uint4 inputs_[kGroups][2];
};

/// With few tokens the products are one chain, whose length is the kernel's time. So operands are
/// read a slab ahead of it, even from the next stage.
template <class Unit, int kTokens, int kSlabs>
__device__ inline void multiply_narrow(float* sums, const LinearArguments& arguments,
                                       StageRing& ring, int warp) {
  const auto read = [&](int slab) { return Operands<Unit, kTokens>(arguments, ring, warp, slab); };
  ring.wait_until_full();
  auto operands = read(0);
  const auto step_to = [&](int slab) {
    const auto next = read(slab);
    operands.multiply(sums);
    operands = next;
  };
  int left = arguments.params.weights.slabs;
#pragma unroll 1
  for (; left > kSlabs; left -= kSlabs) {
    const bool ready = ring.next_is_full();
#pragma unroll
    for (int slab = 1; slab < kSlabs; ++slab) step_to(slab);
    ring.leave(operands.reads(sums));
    if (!ready) ring.wait_until_full();
    step_to(0);
  }
#pragma unroll 1
  for (int slab = 1; slab < left; ++slab) step_to(slab);
  ring.leave(operands.reads(sums));
  operands.multiply(sums);
}

/// Its stages are filled by cp.async, which stays in order with the reads.
template <class Unit, int kTokens>
__device__ inline void multiply_wide(float* sums, const LinearArguments& arguments, StageRing& ring,
                                     int warp) {
  for (int slab = 0; slab < arguments.params.weights.slabs; ++slab, ring.leave()) {
    ring.wait_until_full();
    Operands<Unit, kTokens>(arguments, ring, warp, 0).multiply(sums);
  }
}

__device__ inline void share_factors(const LinearParams& params, const StageRing& ring,
                                     uint32_t factors) {
  wait_for_inputs();
#pragma unroll 1
  for (int first = 0; first < params.tokens; first += 4) {
    const int token = first + lane_id() / 8;
    const float factor = norm_factor(params.norm, min(token, params.tokens - 1));
    if (lane_id() % 8 == 0)
      store_shared_word(factors + token * sizeof(float), __float_as_uint(factor));
  }
  barrier_arrive(ring.factor_barrier());
}

/// Registers are held down so that the blocks of two kernels fit on a multiprocessor together.
constexpr int most_registers(WeightFormat format, int tokens) {
  if (tokens > 16) return 168;
  if (format == WeightFormat::mxfp4) return tokens == 8 ? 64 : 72;
  return tokens == 8 ? 104 : 128;
}

template <WeightFormat kFormat, int kTokens, bool kBulk>
__global__ __maxnreg__(most_registers(kFormat, kTokens)) void linear_mma(
    const __grid_constant__ LinearArguments arguments) {
  const LinearParams& params = arguments.params;
  StageRing ring(arguments.plan, 1);
  ring.initialize<kBulk>();
  const int warp = warp_id();
  if (kBulk && params.awaits_tiles && warp == arguments.plan.warps)
    prefetch(params.idle_work.while_waiting, Pacer(arguments.plan.pace));
  const LinearSchedule schedule(arguments, 1, /*may_choose=*/kTokens == 8);
  const uint32_t factors = spare_words(arguments.plan);
  if (const int rank = warp - arguments.plan.warps; rank >= 0) {
    if (kFormat != WeightFormat::mxfp4 && rank == arguments.plan.copiers)
      return share_factors(params, ring, factors);
    return fill_stages < kFormat, kBulk, kBulk && kTokens == 8 > (arguments, schedule, ring, rank);
  }

  for_each_turn(arguments, schedule, ring, warp, [&](int tile, const TokenTile& tokens) {
    float sums[kTokens / 2] = {};
    if constexpr (kTokens > 16) {
      with_unit<kFormat>(params.weights, [&]<class Unit>(std::type_identity<Unit>) {
        multiply_wide<Unit, kTokens>(sums, arguments, ring, warp);
      });
      finish_tile<kFormat, 1>(params, tile, tokens, sums);
    } else {
      constexpr int kGroups = kTokens / 8;
      TileFinisher finisher(params, tile, tokens);
      TokenInputs inputs[2 * kGroups];
      with_epilogue<kFormat>(params, tile, [&](auto kind) {
        finisher.aim<kind()>();
        finisher.load<kind(), kGroups>(inputs, 0);
      });
      with_unit<kFormat>(params.weights, [&]<class Unit>(std::type_identity<Unit>) {
        constexpr int kSlabs = stage_slabs(kTokens == 8 ? LinearKernel::mma8 : LinearKernel::mma16,
                                           kFormat, Unit::kIsInt4);
        // Experts' tiles are often half empty.
        if (kFormat != WeightFormat::affine && kTokens > 8 && tokens.count <= 8) {
          multiply_narrow<Unit, 8, kSlabs>(sums, arguments, ring, warp);
        } else {
          multiply_narrow<Unit, kTokens, kSlabs>(sums, arguments, ring, warp);
        }
      });
      if (kFormat != WeightFormat::mxfp4 && params.norm.squares != nullptr) {
        barrier_wait(ring.factor_barrier(), 0);
#pragma unroll
        for (int i = 0; i < 2 * kGroups; ++i) {
          inputs[i].factor =
              __uint_as_float(load_shared_word(factors + finisher.place_of(0, i) * sizeof(float)));
        }
      }
      with_epilogue<kFormat>(params, tile, [&](auto kind) {
        finisher.store<kind(), kFormat, kGroups>(sums, inputs, 0);
      });
    }
  });
}

template <WeightFormat kFormat>
LinearEntry mma_kernel(LinearKernel kernel, bool bulk) {
  if (kernel == LinearKernel::mma64) return linear_mma<kFormat, 64, false>;
  if (kernel == LinearKernel::mma16) {
    return bulk ? linear_mma<kFormat, 16, true> : linear_mma<kFormat, 16, false>;
  }
  return bulk ? linear_mma<kFormat, 8, true> : linear_mma<kFormat, 8, false>;
}

}  // namespace treadle::cuda
