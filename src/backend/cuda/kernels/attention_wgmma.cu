// Prefill attention on Hopper. One warpgroup copies queries and tiles of keys, and each of the
// others takes 64 queries through the keys. Blocks stay for the whole launch, so copying runs on
// into the next item.

#include "backend/cuda/kernels/attention_ring.cuh"
#include "backend/cuda/kernels/wgmma.cuh"

namespace treadle::cuda {
namespace {

using namespace wide_attention;

/// Warpgroups use the tensor cores in rotation, so that one's softmax falls under the next's
/// products. Left alone they fall into step, and wait for the same unit at the same time.
template <int kGroups>
class Rotation {
 public:
  __device__ Rotation() : group_(warp_id() / 4) {
    if (group_ == kGroups - 1) pass();
  }
  __device__ ~Rotation() {
    if (group_ == 0) take();
  }

  __device__ void take() const { meet(1 + group_, 256); }
  __device__ void pass() const { pass_by(group_ == kGroups - 1 ? 1 : 2 + group_, 256); }

 private:
  int group_;
};

/// A thread's result over the partitions of an item that it has finished.
template <int kHeadSize>
class Totals {
 public:
  using Values = float[Block<kHeadSize>::kValueWidth / 2];

  __device__ Totals() { clear(); }

  /// Closes a partition, and leaves the normalizers over all so far in the place of its own.
  __device__ LaneFold join(Normalizer (&normalizers)[2]) {
    close_partition(normalizers);
    const float4 both = parked(kParked);
    Normalizer totals[] = {{both.x, both.y}, {both.z, both.w}};
    const LaneFold fold(totals, normalizers);
    parked(kParked) = {totals[0].reference, totals[0].sum, totals[1].reference, totals[1].sum};
    memcpy(normalizers, totals, sizeof totals);
    return fold;
  }

  __device__ void add(const LaneFold& fold, Values& values) {
    fold.scale(values);
#pragma unroll
    for (int i = 0; i < kParked; ++i) parked(i) = folded(fold, parked(i), values + 4 * i);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = folded(fold, held_[i], values + 4 * (kParked + i));
  }

  /// Leaves the result over the whole item in its last partition's place.
  __device__ void finish(const LaneFold& fold, Values& values) const {
    fold.scale(values);
#pragma unroll
    for (int i = 0; i < kParked + kHeld; ++i) {
      const float4 four =
          folded(fold, i < kParked ? parked(i) : held_[i - kParked], values + 4 * i);
      memcpy(values + 4 * i, &four, sizeof four);
    }
  }

  __device__ void clear() {
    parked(kParked) = {kNoScore, 0, kNoScore, 0};
#pragma unroll
    for (int i = 0; i < kParked; ++i) parked(i) = {};
#pragma unroll
    for (float4& four : held_) four = {};
  }

 private:
  using Own = Block<kHeadSize>;
  static constexpr int kParked = Own::kParkedValues / 4;
  static constexpr int kHeld = Own::kValueWidth / 8 - kParked;

  /// The normalizers follow the values.
  __device__ static float4& parked(int index) {
    return Own::template at<float4>(Own::kParkedOffset)[index * Own::kQueryThreads + threadIdx.x];
  }

  __device__ static float4 folded(const LaneFold& fold, float4 total, const float* values) {
    return {fold(0, total.x, values[0]), fold(1, total.y, values[1]), fold(2, total.z, values[2]),
            fold(3, total.w, values[3])};
  }

  float4 held_[kHeld];
};

/// What a tile is the first of.
enum class Starts { nothing, partition, item };

/// One warpgroup's way through its block's items. Each turn on the tensor cores scores a tile and
/// adds up the values of the tile before, even where that belongs to another item. A wide item's
/// row has an exact start, so it has at least one tile.
template <int kHeadSize>
class Attender {
 public:
  __device__ Attender(const AttentionParams& p, Stage<kHeadSize> stage)
      : p_(p), stage_(stage), behind_(stage) {}

  __device__ void run() {
    stage_.wait_until_full();
    open_item();
    start_scores();
    if (!Own::kQueriesStay) wait_for_next_stage();
    wgmma_wait();
    hide_keys();
    open_partition(normalizers_);
    weigh();
    while (true) {
      const int end = min(next_partition<kHeadSize>(tile_ - 1, p_.shape.window), end_tile_);
#pragma unroll 1
      while (tile_ < end) take_tile<Starts::nothing>();
      if (tile_ < end_tile_) {
        take_tile<Starts::partition>();
        continue;
      }
      if (!Own::has_task(++round_)) break;
      open_item();
      take_tile<Starts::item>();
    }
    pin_operands();
    start_values();
    const LaneFold fold = totals_.join(normalizers_);
    finish_values();
    close_item(fold);
  }

 private:
  using Own = Block<kHeadSize>;

  __device__ static int first_query() { return threadIdx.x / 32 * 16; }

  __device__ void wait_for_next_stage() const {
    Stage<kHeadSize> next = stage_;
    next.advance();
    next.wait_until_full();
  }

  __device__ void open_item() {
    const Task& task = Own::task(round_);
    mask_ = LaneMask(p_, task.item, task.range, first_query());
    tile_ = uniform(task.range.first_tile);
    end_tile_ = uniform(task.range.end_tile);
    if constexpr (Own::kQueriesStay) {
      stage_.queries(round_).wait_until_full();
    } else {
      take_queries();
    }
  }

  __device__ void take_queries() {
    const int query = first_query() + lane_id() % 16;
    Stage<kHeadSize> first = stage_;
    uint32_t own = 0;
#pragma unroll
    for (int i = 0; i < Block<kHeadSize>::kQueryStages; ++i, stage_.advance()) {
      wait_for_next_stage();
      if (i == 0 || query >= i * 2 * kKeyTile) own = stage_.keys();
    }
#pragma unroll
    for (int k = 0; k < kHeadSize / 16; ++k) {
      queries_[k] = load_matrices(
          own + query_offset(query, 2 * k + lane_id() / 16, kKeyTileBytes<kHeadSize>));
    }
#pragma unroll
    for (int i = 0; i < Block<kHeadSize>::kQueryStages; ++i, first.advance()) {
      barrier_arrive_once_a_warp(first.empty());
    }
  }

  template <Starts kStarts>
  __device__ void take_tile() {
    pin_operands();
    rotation_.take();
    start_scores();
    start_values();
    rotation_.pass();
    // This costs nothing here. But a stage after queries that stay is filled only once they are
    // left.
    if (!Own::kQueriesStay) wait_for_next_stage();
    values_begun_ = kStarts == Starts::nothing;
    const auto finish_products = [&] {
      wgmma_wait<1>();
      hide_keys();
      finish_values();
    };
    if constexpr (kStarts == Starts::nothing) {
      finish_products();
    } else {
      const LaneFold fold = totals_.join(normalizers_);
      finish_products();
      kStarts == Starts::item ? close_item(fold) : totals_.add(fold, values_);
      open_partition(normalizers_);
    }
    weigh();
  }

  __device__ void pin_operands() {
    pin(weights_);
    pin<Own::kValueWidth / 2>(values_);
  }

  __device__ void start_scores() {
    const uint64_t keys = describe_operand(stage_.keys());
    // Hidden from the compiler, which would keep every step's operand in registers.
    const uint64_t queries =
        Own::kQueriesStay ? describe_operand(uniform(stage_.queries(0).keys() +
                                                     threadIdx.x / 128 * kKeyTileBytes<kHeadSize>))
                          : 0;
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < kHeadSize / 16; ++k) {
      const int offset = k / 4 * kKeySlabBytes + k % 4 * 32;
      if constexpr (Own::kQueriesStay) {
        wgmma_from_shared(scores_, advance_operand(queries, offset), advance_operand(keys, offset),
                          k > 0);
      } else {
        wgmma<kKeyTile>(scores_, queries_[k], advance_operand(keys, offset), k > 0);
      }
    }
    wgmma_commit();
  }

  /// Follows the wait for a tile's scores.
  __device__ void hide_keys() {
    pin<32>(scores_);
    if (Own::kQueriesStay && tile_ + 1 == end_tile_)
      barrier_arrive_once_a_warp(stage_.queries(round_).empty());
    mask_.apply(scores_, tile_, p_.shape.window);
  }

  __device__ void weigh() {
    TileSoftmax<2>(scores_, p_.scale * kLog2E, normalizers_).weigh(weights_, values_);
    if (Own::kQueriesStay) wait_for_next_stage();
    behind_ = stage_;
    stage_.advance();
    ++tile_;
  }

  __device__ void start_values() {
    const uint64_t values = describe_operand(behind_.values(), kKeySlabBytes);
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      wgmma<Own::kValueWidth, true>(values_, weights_[k], advance_operand(values, k * 2048),
                                    k > 0 || values_begun_);
    }
    wgmma_commit();
  }

  __device__ void finish_values() {
    wgmma_wait();
    pin_operands();
    barrier_arrive_once_a_warp(behind_.empty());
  }

  /// For the task of the round before.
  __device__ void close_item(const LaneFold& fold) {
    totals_.finish(fold, values_);
    const Task& task = Own::task(round_ - 1);
    const bool shared =
        p_.sinks != nullptr && p_.shape.kv_heads * p_.shape.group <= kMostSharedSinks;
    LaneOutput<kHeadSize>(p_, task.item, task.kv_head, first_query(),
                          shared ? Own::template at<float>(Own::kSinksOffset) : p_.sinks)
        .template store<Own::kValueWidth>(values_, normalizers_,
                                          Own::kItemTasks > 1 ? task.first_dimension : 0);
    totals_.clear();
  }

  const AttentionParams& p_;
  Rotation<Block<kHeadSize>::kQueryThreads / 128> rotation_;
  Stage<kHeadSize> stage_;
  Stage<kHeadSize> behind_;  ///< Whose values are still to be added.
  int round_ = 0;
  int tile_;
  int end_tile_;
  LaneMask mask_;
  uint4 queries_[kHeadSize / 16];  ///< Unless they stay in shared memory.
  float scores_[32] = {};
  uint4 weights_[4];
  Normalizer normalizers_[2];
  float values_[Own::kValueWidth / 2] = {};
  bool values_begun_ = false;  ///< If not, the next product overwrites them.
  Totals<kHeadSize> totals_;
};

template <int kHeadSize>
__global__ __launch_bounds__(Block<kHeadSize>::kThreads,
                             1) void attend(const __grid_constant__ Stamped<AttentionParams> p) {
  if constexpr (!kCompilingForHopper) __trap();
  using Own = Block<kHeadSize>;
  const uint32_t shared = dynamic_shared();
  if (threadIdx.x <= Own::kStages) {
    const Stage<kHeadSize> stage(shared, threadIdx.x);
    barrier_init(stage.full(), 128);
    barrier_init(stage.empty(), Own::kQueryThreads / 32);
  }
  share_tasks<Own>(p);
  __syncthreads();
  start_next_kernel();
  begin_work(p.stamp);
  if (!Own::has_task(0)) return;
  if (warp_id() >= Own::kQueryThreads / 32) {
    release_registers<Own::kCopyRegisters>();
    copy_items(p, Stage<kHeadSize>(shared));
  } else {
    claim_registers<Own::kQueryRegisters>();
    Attender<kHeadSize>(p, Stage<kHeadSize>(shared)).run();
  }
}

template <int kHeadSize>
void run(Queue& queue, int items, const AttentionParams& params) {
  const int tasks = items * params.shape.kv_heads * Block<kHeadSize>::kItemTasks;
  const int blocks =
      std::min(tasks, round_up(ceil_div(tasks, kMostRounds), device_traits().multiprocessors));
  launch(queue, attention_name(params.shape), attend<kHeadSize>,
         {dim3(blocks), Block<kHeadSize>::kThreads, Block<kHeadSize>::kSharedBytes}, params);
}

}  // namespace

void run_wgmma_attention(Queue& queue, int items, const AttentionParams& params) {
  const int size = params.shape.head_size;
  (size == 64 ? run<64> : size == 128 ? run<128> : run<256>)(queue, items, params);
}

}  // namespace treadle::cuda
