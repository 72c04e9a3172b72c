#pragma once

// The part that all the product kernels share: a ring of stages in shared
// memory that some warps fill while the others multiply.
//
// A stage is [slab, token, 64] activations, then [bundle, slab, tile in bundle] units of weights.

#include "backend/cuda/kernels/bus.cuh"
#include "backend/cuda/kernels/linear_schedule.cuh"

namespace treadle::cuda {

/// A warp's place in the ring. Each stage has a barrier for "full" and one for "empty".
class StageRing {
 public:
  __device__ StageRing(const LinearPlan& plan, int cluster)
      : plan_(plan),
        cluster_(cluster),
        first_stage_(dynamic_shared()),
        first_barrier_(first_stage_ + plan.stages * plan.stage_bytes),
        stage_(first_stage_),
        barrier_(first_barrier_) {}

  /// Called by the whole block.
  template <bool kBulk>
  __device__ void initialize() const {
    if (threadIdx.x < plan_.stages) {
      barrier_init(first_barrier_ + 16 * threadIdx.x, kBulk ? 1 : 32);
      barrier_init(first_barrier_ + 16 * threadIdx.x + 8, plan_.warps * cluster_);
      if constexpr (kBulk) fence_async_proxy();
    }
    if (threadIdx.x == 0) barrier_init(factor_barrier(), 32);
    cluster_ > 1 ? sync_cluster() : __syncthreads();
  }

  __device__ int cluster() const { return cluster_; }

  __device__ uint32_t activations(int slab) const {
    return stage_ + slab * plan_.tile_tokens * kSlabRowBytes;
  }

  template <WeightFormat kFormat>
  __device__ uint32_t unit(int bytes, int tile, int slab) const {
    constexpr int kBundle = bundle_tiles(kFormat);
    const int first = plan_.stage_slabs * plan_.tile_tokens * kSlabRowBytes +
                      (tile / kBundle * plan_.stage_slabs * kBundle + tile % kBundle) * bytes;
    return stage_ + first + slab * kBundle * bytes;
  }

  __device__ uint32_t factor_barrier() const { return first_barrier_ + kLinearBarrierBytes; }

  __device__ uint32_t full_barrier() const { return barrier_; }
  __device__ uint32_t empty_barrier() const { return barrier_ + 8; }
  __device__ void wait_until_full() const { barrier_wait(full_barrier(), parity_); }
  __device__ bool next_is_full() const {
    StageRing next = *this;
    next.advance();
    return barrier_passed(next.barrier_, next.parity_);
  }
  __device__ void wait_until_empty() const { barrier_wait(empty_barrier(), parity_ ^ 1); }

  /// A stage is empty once the whole cluster has done with it.
  __device__ void release(uint32_t empty_barrier) const {
    cluster_ > 1 ? barrier_arrive_in_cluster(empty_barrier, cluster_)
                 : barrier_arrive_once_a_warp(empty_barrier);
  }

  __device__ void advance() {
    stage_ += plan_.stage_bytes;
    barrier_ += 16;
    if (stage_ == first_barrier_) {
      stage_ = first_stage_;
      barrier_ = first_barrier_;
      parity_ ^= 1;
    }
  }

  /// Follows the warp's last read of a stage. An arrival can overtake reads that are still on their
  /// way, and the copy engine would then overwrite them, so it is made to depend on `reads`: any
  /// word computed from them all.
  __device__ void leave(uint32_t reads = 0) {
    release(empty_barrier() + (reads & plan_.zero));
    advance();
  }

  /// Lets a turn's stages go by, for a warp that has no tile in it.
  __device__ void skip(int slabs) {
    for (int slab = 0; slab < slabs; slab += plan_.stage_slabs) {
      wait_until_full();
      leave();
    }
  }

 private:
  const LinearPlan& plan_;
  int cluster_;
  uint32_t first_stage_;
  uint32_t first_barrier_;
  uint32_t stage_;
  uint32_t barrier_;
  int parity_ = 0;
};

/// The copies that fill the stages of one turn: by the copy engine, or else 16 bytes a lane.
template <WeightFormat kFormat, bool kBulk>
class StageFiller {
 public:
  __device__ StageFiller(const LinearArguments& arguments, const LinearWork& work)
      : p_(arguments.params),
        plan_(arguments.plan),
        bundles_(work.tiles / kBundle),
        weights_(
            p_.weights.unit<kFormat>(work.tokens.matrix * p_.weights.tiles + work.first_tile, 0)),
        input_(reinterpret_cast<const std::byte*>(p_.input.at(work.tokens.first, 0))),
        // The slabs of a narrow panel are adjacent, and go as one copy.
        narrow_(p_.input.slab_stride == work.tokens.count * kSlabColumns &&
                work.tokens.count == plan_.tile_tokens),
        input_bytes_(work.tokens.count * kSlabRowBytes) {}

  __device__ void copy_weights(const StageRing& ring, int slab) const {
    expect(ring, slab);
    copy_bundles(ring, slab, 0, bundles_);
  }

  /// Fills the ring with the first `early` slabs' weights, at the pace of the bus for as long as
  /// the input is awaited, and then goes on into the L2 cache. Says whether it got to the end.
  __device__ bool fetch_ahead(StageRing ring, int early, Pacer& pacer) const {
    const auto waiting = [first = ring.full_barrier()] { return !barrier_passed(first, 0); };
    for (int slab = 0; slab < early; slab += plan_.stage_slabs, ring.advance()) {
      expect(ring, slab);
      for (int bundle = 0; bundle < bundles_; ++bundle) {
        if (slab > 0 && waiting()) pacer.take(slabs_from(slab) * bundle_bytes());
        copy_bundles(ring, slab, bundle, 1);
      }
    }
    // Bundle by bundle, so that every later stage has some use of the bus.
    int budget = plan_.lookahead_bytes;
    for (int bundle = 0; bundle < bundles_; ++bundle) {
      for (int end = p_.weights.slabs; end > early; end -= plan_.stage_slabs) {
        const int first = max(early, end - plan_.stage_slabs);
        const int bytes = (end - first) * bundle_bytes();
        budget -= bytes;
        if (budget < 0 || !waiting()) return false;
        pacer.take(bytes);
        if (lane_id() == 0) prefetch_bulk(weights_at(bundle, first), bytes);
      }
    }
    return true;
  }

  __device__ void copy_input(const StageRing& ring, int slab) const {
    const int slabs = slabs_from(slab);
    const int64_t stride = int64_t{p_.input.slab_stride} * sizeof(Bf16);
    if (ring.cluster() > 1) return share_input(ring, input_ + slab * stride);
    copy(ring, {ring.activations(0), plan_.tile_tokens * kSlabRowBytes},
         {input_ + slab * stride, stride}, narrow_ ? 1 : slabs,
         narrow_ ? slabs * input_bytes_ : input_bytes_, kEvictNormally);
    if constexpr (!kBulk) barrier_arrive_after_copies(ring.full_barrier());
  }

 private:
  static constexpr int kBundle = bundle_tiles(kFormat);

  struct Target {
    uint32_t address;
    int stride;
  };
  struct Source {
    const std::byte* address;
    int64_t stride;
  };

  __device__ int bundle_bytes() const { return kBundle * p_.weights.unit_bytes_as(kFormat); }

  __device__ int slabs_from(int slab) const {
    return min(plan_.stage_slabs, p_.weights.slabs - slab);
  }

  __device__ const std::byte* weights_at(int bundle, int slab) const {
    return weights_ + (int64_t{bundle} * p_.weights.slabs + slab) * bundle_bytes();
  }

  __device__ void expect(const StageRing& ring, int slab) const {
    if constexpr (kBulk) {
      const int bytes = slabs_from(slab) * (bundles_ * bundle_bytes() + input_bytes_);
      if (lane_id() == 0) barrier_expect(ring.full_barrier(), bytes);
      __syncwarp();
    }
  }

  __device__ void copy_bundles(const StageRing& ring, int slab, int first, int count) const {
    const uint32_t target = ring.unit<kFormat>(bundle_bytes() / kBundle, first * kBundle, 0);
    copy(ring, {target, plan_.stage_slabs * bundle_bytes()},
         {weights_at(first, slab), int64_t{p_.weights.slabs} * bundle_bytes()}, count,
         slabs_from(slab) * bundle_bytes(),
         plan_.reads_weights_once ? kEvictFirst : kEvictNormally);
  }

  /// A cluster is two blocks, and its stages are one slab.
  __device__ void share_input(const StageRing& ring, const std::byte* slab) const {
    const int bytes = input_bytes_ / 2;
    const int offset = blockIdx.x % 2 * bytes;
    if (lane_id() == 0) {
      multicast_bulk(ring.activations(0) + offset, slab + offset, bytes, ring.full_barrier(), 2);
    }
  }

  __device__ static void copy(const StageRing& ring, Target to, Source from, int runs, int bytes,
                              uint64_t eviction) {
    const int lane = lane_id();
    if constexpr (kBulk) {
      if (lane < runs) {
        copy_bulk(to.address + lane * to.stride, from.address + lane * from.stride, bytes,
                  ring.full_barrier(), eviction);
      }
    } else {
      for (int run = 0; run < runs; ++run) {
        for (int offset = lane * 16; offset < bytes; offset += 512) {
          copy_async<16>(to.address + run * to.stride + offset,
                         from.address + run * from.stride + offset);
        }
      }
    }
  }

  const LinearParams& p_;
  const LinearPlan& plan_;
  int bundles_;
  const std::byte* weights_;
  const std::byte* input_;
  bool narrow_;
  int input_bytes_;
};

/// A copying warp's place in the ring: it fills one stage in every `plan.copiers`.
struct Copier {
  StageRing ring;
  int stages_to_pass;

  /// Calls `fill(slab)` for this warp's stages among those of slabs [first, end).
  template <class Fill>
  __device__ void go_through(const LinearPlan& plan, int first, int end, Fill fill) {
#pragma unroll 1
    for (int slab = first; slab < end; slab += plan.stage_slabs, ring.advance()) {
      if (stages_to_pass-- > 0) continue;
      stages_to_pass = plan.copiers - 1;
      fill(slab);
    }
  }
};

/// A copying warp. Weights do not depend on the kernel ahead, so it fills the ring with them while
/// that kernel runs: this is what keeps the memory bus busy between kernels.
template <WeightFormat kFormat, bool kBulk, bool kPaced = false>
__device__ inline void fill_stages(const LinearArguments& arguments, LinearSchedule schedule,
                                   const StageRing& ring, int rank) {
  const LinearPlan& plan = arguments.plan;
  const int slabs = arguments.params.weights.slabs;
  const bool awaits_tiles = arguments.params.awaits_tiles;
  const IdleWork& idle_work = arguments.params.idle_work;
  const BusMark bus(arguments.params.bus);
  if (rank == 0) bus.set(plan.holds_bus);
  if (!awaits_tiles) bus.wait_for_turn();

  Copier own{ring, rank};
  for (; !schedule.done(); schedule.advance()) {
    const StageFiller<kFormat, kBulk> filler(arguments, schedule.work());
    int early = 0;
    if (schedule.first() && !awaits_tiles) {
      early = min(slabs, plan.stages * plan.stage_slabs);
      if constexpr (kPaced) {
        // The first warp may still be at it when the input comes, so the last one fetches that.
        if (rank == 0) {
          Pacer pacer(plan.pace);
          const bool has_all = filler.fetch_ahead(ring, early, pacer);
          prefetch(idle_work.while_waiting, pacer);
          if (has_all && schedule.last()) bus.set(false);
        }
        wait_for_inputs();
        StageRing at = ring;
        for (int slab = 0; rank == plan.copiers - 1 && slab < early; slab += plan.stage_slabs) {
          filler.copy_input(at, slab);
          at.advance();
        }
        own.go_through(plan, 0, early, [](int) {});
      } else {
        Copier ahead = own;
        ahead.go_through(plan, 0, early, [&](int slab) { filler.copy_weights(ahead.ring, slab); });
        wait_for_inputs();
        own.go_through(plan, 0, early, [&](int slab) { filler.copy_input(own.ring, slab); });
      }
    }
    own.go_through(plan, early, slabs, [&](int slab) {
      own.ring.wait_until_empty();
      filler.copy_weights(own.ring, slab);
      filler.copy_input(own.ring, slab);
    });
  }
  // The copy engine works in order, so nothing may get ahead of the last stage.
  meet(2, 32 * plan.copiers);
  if (rank == 0) {
    bus.set(false);
    if (kPaced) prefetch(idle_work.at_the_end, Pacer(plan.pace));
  }
  if constexpr (!kBulk) {
    commit_copies();
    wait_for_copies<0>();
  }
}

/// Calls `multiply(tile, tokens)` for each of a multiplying warp's turns.
template <class Multiply>
__device__ __forceinline__ void for_each_turn(const LinearArguments& arguments,
                                              LinearSchedule schedule, StageRing& ring, int warp,
                                              Multiply multiply) {
  // The next kernel may read the tiles as it starts, so not before there is a schedule.
  if (warp == 0) start_next_kernel();
  begin_work(arguments.stamp);
  for (; !schedule.done(); schedule.advance()) {
    const LinearWork work = schedule.work();
    if (warp < work.tiles) {
      multiply(work.first_tile + warp, work.tokens);
    } else {
      ring.skip(arguments.params.weights.slabs);
    }
  }
}

using LinearEntry = void (*)(LinearArguments);

// Each format's kernels are compiled in files of their own.
template <WeightFormat kFormat>
LinearEntry mma_kernel(LinearKernel kernel, bool bulk);
template <WeightFormat kFormat>
LinearEntry wgmma_kernel(LinearKernel kernel);

}  // namespace treadle::cuda
