// Attention on mma.sync: for decoding, and for prefill where wgmma does not serve.
//
// A team of warps takes 16 queries. Each scores its share of a tile's keys, and after they have
// pooled the scores, adds up its share of the values' dimensions. So no sum is split, and a short
// step's tile takes a quarter of the time that it would on one warp.

#include "backend/cuda/kernels/attention_item.cuh"

namespace treadle::cuda {
namespace {

/// A tile goes through shared memory in parts: those of its keys, then those of its values.
template <int kHead, int kQueries, int kTeam, int kRing>
struct Block {
  static constexpr int kHeadSize = kHead;
  static constexpr int kTeamWarps = kTeam;
  static constexpr int kStages = kRing;
  static constexpr int kTeams = kQueries / 16;
  static constexpr int kWarps = kTeams * kTeam;
  static constexpr int kPartWidth = kHead < 128 ? kHead : 128;
  static constexpr int kParts = kHead / kPartWidth;  ///< Of the keys, and again of the values.
  static constexpr int kOwnKeys = kKeyTile / kTeam;
  static constexpr int kOwnWidth = kPartWidth / kTeam;

  static constexpr int kTeamQueryBytes = 16 * kHead * sizeof(Bf16);
  static constexpr int kTeamScoreBytes = kTeam > 1 ? 16 * kKeyTile * sizeof(float) : 0;
  static constexpr int kQueriesOffset = kRing * kKeyTileBytes<kPartWidth>;
  static constexpr int kScoresOffset = kQueriesOffset + kTeams * kTeamQueryBytes;
  static constexpr int kSharedBytes = kScoresOffset + kTeams * kTeamScoreBytes;
  /// Blocks on a multiprocessor that registers should allow.
  static constexpr int kResident = kTeams == 1 && kSharedBytes < 44 * 1024 ? 5 : 1;
};

/// The parts of an item's tiles, in order. The whole block fetches them, and takes each together.
template <class Block>
class PartRing {
 public:
  __device__ PartRing(const AttentionParams& p, const AttentionItem& item, const KeyRange& range,
                      int kv_head, uint32_t shared)
      : p_(p),
        range_(range),
        loader_(range.loader<Block::kPartWidth, Block::kWarps>(
            p.cache, p.tables.data() + item.table, kv_head)),
        shared_(shared) {}

  /// Fills the ring, and waits for the kernel ahead as late as it can.
  __device__ void begin(uint64_t* stamp) {
    constexpr int kSmallGrid = 256;
    const int past_tiles = p_.past_is_ready ? range_.row_start / kKeyTile - range_.first_tile : 0;
    const int early = max(0, min(past_tiles * kTileParts, Block::kStages));
#pragma unroll 1
    for (int part = 0; part <= Block::kStages; ++part) {
      if (part == early) {
        // In a small step the next product's weights would be ahead of these on the memory bus.
        if (kCompilingForHopper && p_.past_is_ready && gridDim.x <= kSmallGrid) {
          loader_.prefetch(range_.first_tile + part / kTileParts, range_.end_tile);
        }
        begin_work(stamp);
      }
      if (part < Block::kStages) fetch(part);
    }
  }

  /// Gives the next part. It is also a barrier, after which the part before is overwritten.
  __device__ uint32_t take() {
    wait_for_copies<Block::kStages - 2>();
    loader_.finish(p_.cache, stage(taken_));
    __syncthreads();
    if (taken_ > 0) fetch(taken_ - 1 + Block::kStages);
    return stage(taken_++);
  }

 private:
  static constexpr int kTileParts = 2 * Block::kParts;

  __device__ uint32_t stage(unsigned part) const {
    return shared_ + part % Block::kStages * kKeyTileBytes<Block::kPartWidth>;
  }

  __device__ void fetch(unsigned part) {
    if (const int tile = range_.first_tile + part / kTileParts; tile < range_.end_tile) {
      loader_.start(stage(part), tile, part / Block::kParts % 2,
                    part % Block::kParts * Block::kPartWidth);
    }
    commit_copies();
  }

  const AttentionParams& p_;
  const KeyRange& range_;
  TileLoader<Block::kPartWidth, Block::kWarps> loader_;
  uint32_t shared_;
  unsigned taken_ = 0;
};

/// A team's queries are [slab, query, 64], swizzled like keys.
__device__ inline uint32_t query_offset(int query, int piece) {
  return (piece >> 3) * 16 * kSlabRowBytes + piece_offset(query, piece & 7);
}

/// A thread's share of bringing the item's queries to shared memory.
template <class Block>
class QueryMover {
 public:
  __device__ QueryMover(const AttentionParams& p, const AttentionItem& item, int kv_head)
      : from_(reinterpret_cast<const uint4*>(
            p.queries +
            size_t{QueryPlace(p.shape, item, kv_head, query()).row(p.shape)} * Block::kHeadSize)) {}

  __device__ void move(uint32_t queries) const {
    uint4 pieces[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) pieces[i] = __ldcg(from_ + piece(i));
    const uint32_t team = queries + query() / 16 * Block::kTeamQueryBytes;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      store_shared(team + query_offset(query() % 16, piece(i)), pieces[i]);
    }
  }

 private:
  static constexpr int kThreads = 2 * Block::kTeamWarps;  ///< For each query.
  static constexpr int kPieces = Block::kHeadSize / 8 / kThreads;

  __device__ static int query() { return threadIdx.x / kThreads; }
  __device__ static int piece(int i) { return i * kThreads + threadIdx.x % kThreads; }

  const uint4* from_;
};

/// Adds kWidth dimensions' products to the scores of kKeys keys.
template <int kWidth, int kKeys>
__device__ inline void score_keys(float* scores, uint32_t queries, uint32_t keys) {
#pragma unroll
  for (int k = 0; k < kWidth / 16; k += 2) {
    const auto query = [&](int step) {
      return load_matrices(queries + query_offset(lane_id() % 16, 2 * step + lane_id() / 16));
    };
    const uint4 a[] = {query(k), query(k + 1)};
    uint4 b[kKeys / 8];
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n) {
      b[n] = load_matrices(keys + n * 1024 + piece_offset(lane_id() % 8, 2 * k + lane_id() / 8));
    }
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n) mma(scores + 4 * n, a[0], b[n].x, b[n].y);
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n) mma(scores + 4 * n, a[1], b[n].z, b[n].w);
  }
}

template <int kWidth>
__device__ inline void add_values(float* sums, const uint4 (&weights)[4], uint32_t values,
                                  int first_dimension) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int n = 0; n < kWidth / 8; n += 2) {
      const int piece = first_dimension / 8 + n + lane_id() / 16;
      const uint4 b = load_matrices<true>(values + k * 2048 + piece_offset(lane_id() % 16, piece));
      mma(sums + 4 * n, weights[k], b.x, b.y);
      mma(sums + 4 * n + 4, weights[k], b.z, b.w);
    }
  }
}

template <class Block>
__global__ __launch_bounds__(32 * Block::kWarps, Block::kResident) void attend(
    const __grid_constant__ Stamped<AttentionParams> p) {
  constexpr int kOwnKeys = Block::kOwnKeys;
  constexpr int kOwnWidth = Block::kOwnWidth;
  constexpr int kValues = Block::kParts * kOwnWidth / 2;
  start_next_kernel();
  const StepArray<AttentionItem>& items = Block::kTeams == 1 ? p.narrow_items : p.wide_items;
  const int index = blockIdx.x / p.shape.kv_heads;
  const int kv_head = blockIdx.x % p.shape.kv_heads;
  // Spare blocks leave at once, to make room. The first is never spare, and does the waiting.
  if (index >= items.size()) return;
  const AttentionItem item = items.data()[index];
  const KeyRange range(p, item, uniform(p.positions[item.first_token]));
  const int team = Block::kTeams == 1 ? 0 : warp_id() / Block::kTeamWarps;
  const int rank = warp_id() % Block::kTeamWarps;
  const LaneMask mask(p, item, range, 16 * team);
  const LaneOutput<Block::kHeadSize> output(p, item, kv_head, 16 * team, p.sinks);
  const QueryMover<Block> mover(p, item, kv_head);
  const uint32_t shared = dynamic_shared();
  const uint32_t queries = shared + Block::kQueriesOffset + team * Block::kTeamQueryBytes;
  const uint32_t pool =
      shared + Block::kScoresOffset + team * Block::kTeamScoreBytes + lane_id() * 16;
  PartRing<Block> ring(p, item, range, kv_head, shared);
  ring.begin(p.stamp);
  mover.move(shared + Block::kQueriesOffset);

  float totals[kValues] = {};
  Normalizer total_normalizers[2];
  for (int tile = range.first_tile; tile < range.end_tile;) {
    float values[kValues] = {};
    Normalizer normalizers[2];
    open_partition(normalizers);
    for (const int end =
             min(next_partition<Block::kHeadSize>(tile, p.shape.window), range.end_tile);
         tile < end; ++tile) {
      float scores[32] = {};
#pragma unroll
      for (int part = 0; part < Block::kParts; ++part) {
        score_keys<Block::kPartWidth, kOwnKeys>(
            scores, queries + query_offset(0, part * Block::kPartWidth / 8),
            ring.take() + rank * kOwnKeys * kSlabRowBytes);
      }
#pragma unroll
      for (int n = 0; Block::kTeamWarps > 1 && n < kOwnKeys / 8; ++n) {
        const float* own = scores + 4 * n;
        store_shared_floats(pool + (rank * kOwnKeys / 8 + n) * 512,
                            {own[0], own[1], own[2], own[3]});
      }
      uint32_t stage = ring.take();
#pragma unroll
      for (int n = 0; Block::kTeamWarps > 1 && n < 8; ++n) {
        const float4 pooled = load_shared_floats(pool + n * 512);
        memcpy(scores + 4 * n, &pooled, sizeof pooled);
      }

      mask.apply(scores, tile, p.shape.window);
      const float scale = p.scale * kLog2E;
      uint4 weights[4];
      if (Block::kTeams == 1 && item.queries <= 8) {
        TileSoftmax<1>(scores, scale, normalizers).weigh(weights, values);
      } else {
        TileSoftmax<2>(scores, scale, normalizers).weigh(weights, values);
      }
#pragma unroll
      for (int part = 0; part < Block::kParts; ++part) {
        if (part > 0) stage = ring.take();
        add_values<kOwnWidth>(values + part * kOwnWidth / 2, weights, stage, rank * kOwnWidth);
      }
    }
    close_partition(normalizers);
    const LaneFold fold(total_normalizers, normalizers);
    fold.scale(values);
#pragma unroll
    for (int i = 0; i < kValues; ++i) totals[i] = fold(i, totals[i], values[i]);
  }
#pragma unroll
  for (int part = 0; part < Block::kParts; ++part) {
    output.template store<kOwnWidth>(totals + part * kOwnWidth / 2, total_normalizers,
                                     part * Block::kPartWidth + rank * kOwnWidth);
  }
}

template <int kHeadSize, int kQueries, int kTeamWarps, int kStages>
void run(Queue& queue, int items, const AttentionParams& params) {
  using Own = Block<kHeadSize, kQueries, kTeamWarps, kStages>;
  const int blocks = items * params.shape.kv_heads;
  // They are placed as the product before the last one leaves, and would crowd into the first
  // places that it frees. That would slow them, and keep the next product out.
  const DeviceTraits& device = device_traits();
  const int spread =
      device.hopper && blocks <= device.multiprocessors ? device.shared_bytes / 4 + 4096 : 0;
  launch(queue, attention_name(params.shape), attend<Own>,
         {dim3(blocks), 32 * Own::kWarps, std::max(Own::kSharedBytes, spread)}, params);
}

}  // namespace

void run_narrow_attention(Queue& queue, int items, const AttentionParams& params) {
  constexpr int kQueries = kNarrowItemQueries;
  const int size = params.shape.head_size;
  if (size == 512) return run<512, kQueries, 8, 4>(queue, items, params);
  if (size == 256) return run<256, kQueries, 4, 4>(queue, items, params);
  if (size == 128) return run<128, kQueries, 4, 4>(queue, items, params);
  // A window of 128 keys touches three tiles, which are then all fetched at once.
  if (!is_partitioned(params.shape.window)) return run<64, kQueries, 4, 6>(queue, items, params);
  run<64, kQueries, 4, 4>(queue, items, params);
}

void run_wide_attention(Queue& queue, int items, const AttentionParams& params) {
  const int size = params.shape.head_size;
  if (size == 512) {
    // Where shared memory allows, more is fetched ahead.
    constexpr int kQueries = wide_item_queries(512, false);
    return (device_traits().hopper ? run<512, kQueries, 4, 8>
                                   : run<512, kQueries, 4, 3>)(queue, items, params);
  }
  if (size == 256) return run<256, wide_item_queries(256, false), 2, 3>(queue, items, params);
  if (size == 128) return run<128, wide_item_queries(128, false), 1, 4>(queue, items, params);
  run<64, wide_item_queries(64, false), 1, 4>(queue, items, params);
}

}  // namespace treadle::cuda
