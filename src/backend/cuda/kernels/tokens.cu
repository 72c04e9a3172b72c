#include "backend/cuda/kernels/tokens.h"

#include <array>

#include "backend/cuda/kernels/heads.cuh"
#include "backend/cuda/kernels/residual.cuh"
#include "backend/cuda/kernels/stamped.cuh"
#include "base/integers.h"

namespace treadle::cuda {
namespace {

constexpr int kThreads = 128;

/// A block for each row. The cursors that it reads are written by the step before, so it must not
/// start the next kernel early.
__global__ void resolve(const __grid_constant__ Stamped<ResolveParams> p) {
  begin_work(p.stamp);
  start_next_kernel();
  if (blockIdx.x == 0) {
    for (int token = p.given_tokens.size() + threadIdx.x; token < p.capacity; token += kThreads) {
      p.tokens[token] = p.positions[token] = 0;
      p.token_rows[token] = -1;
    }
  }
  if (blockIdx.x >= p.rows.size()) return;
  const StepRow row = p.rows.data()[blockIdx.x];
  const TokenId* given = p.given_tokens.data() + row.first_token;
  const Cursor first = row.start < 0 ? p.cursors[row.slot] : Cursor{row.start, given[0]};
  for (int i = threadIdx.x; i < row.count; i += kThreads) {
    p.tokens[row.first_token + i] = i == 0 ? first.token : given[i];
    p.positions[row.first_token + i] = first.position + i;
    p.token_rows[row.first_token + i] = blockIdx.x;
  }
  __syncthreads();
  if (threadIdx.x == 0) p.cursors[row.slot].position = first.position + row.count;
}

/// Padding repeats the step's first token.
__device__ inline int chosen_token(const StepArray<int>& chosen) {
  return blockIdx.x < chosen.size() ? chosen.data()[blockIdx.x] : 0;
}

/// A block for each token, and a thread for each frequency.
__global__ void place(const __grid_constant__ Stamped<PlaceParams> p) {
  start_next_kernel();
  const bool chooses = p.chosen_positions != nullptr;
  const int token = chooses ? chosen_token(p.chosen) : blockIdx.x;
  const float frequency = p.frequencies[threadIdx.x];
  const RowPages* rows = p.rows.data();
  const int* tables = p.tables.data();
  begin_work(p.stamp);
  const int position = __ldcg(p.positions + token);
  if (threadIdx.x == 0 && chooses) p.chosen_positions[blockIdx.x] = position;
  if (threadIdx.x == 0 && !chooses) {
    const int row = __ldcg(p.token_rows + token);
    int place = kNotCached;
    if (row >= 0 && position >= rows[row].write_from) {
      const int page_size = 1 << p.page_shift;
      place = tables[rows[row].table + position / page_size] * page_size + position % page_size;
    }
    p.places[token] = place;
  }
  float sine, cosine;
  sincosf(position * frequency, &sine, &cosine);
  p.turns[blockIdx.x * p.frequency_count + threadIdx.x] = {cosine * p.rope_scale,
                                                           sine * p.rope_scale};
}

__global__ void embed(const __grid_constant__ Stamped<EmbedParams> p) {
  const int token = blockIdx.x;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 8;
  if (column >= p.residual.width) return;
  const Octet norm_weight = Octet::load(p.residual.norm_weight + column);
  begin_work(p.stamp);
  start_next_kernel();
  store_residual(p.residual, token, column,
                 embedding_octet(p.table, __ldcg(p.tokens + token), column) * p.scale, norm_weight);
}

/// A warp for each head, and a lane for each pair of rows in each slab of it.
template <int kSlabs>
__global__ void head_norm(const __grid_constant__ Stamped<HeadNormParams> p) {
  constexpr int kHeadSize = kSlabs * kSlabColumns;
  start_next_kernel();
  const HeadOutputs& heads = p.heads;
  const int token = blockIdx.x;
  const int first_row = (blockIdx.y * kThreads + threadIdx.x) / 32 * kHeadSize;
  if (first_row >= heads.query_rows + 2 * heads.key_rows) return;
  const bool is_query = first_row < heads.query_rows;
  const DeviceNorm norm = p.norms[!is_query + (first_row >= heads.query_rows + heads.key_rows)];
  const auto dimension = [&](int slab) { return slab * kSlabColumns + 2 * lane_id(); };

  const int place = __ldcg(heads.places + token);
  float2 turns[kSlabs];
  float2 weights[kSlabs];
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    turns[slab] = __ldcg(turn_of(heads, token, dimension(slab)));
    weights[slab] =
        norm ? *reinterpret_cast<const float2*>(norm.weight + dimension(slab)) : float2{1, 1};
  }
  begin_work(p.stamp);

  float2 values[kSlabs];
  float squares = 0;
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    const float* pair = p.rows + int64_t{token} * p.row_stride + first_row + dimension(slab);
    values[slab] = __ldcg(reinterpret_cast<const float2*>(pair));
    squares += fmaf(values[slab].x, values[slab].x, values[slab].y * values[slab].y);
  }
  const float factor = norm ? rms_factor(sum_over_lanes<32>(squares), kHeadSize, norm.epsilon) : 1;
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    float2 value{values[slab].x * factor * weights[slab].x,
                 values[slab].y * factor * weights[slab].y};
    const int row = first_row + dimension(slab);
    if (is_query) {
      value = rotate(value, turns[slab]);
      *reinterpret_cast<uint32_t*>(query_of(heads, token, row)) = pack_bf16(value.x, value.y);
    } else {
      CachedPair(heads, row).store(heads.cache, place, value, turns[slab]);
    }
  }
}

__global__ void ring_store(const __grid_constant__ Stamped<RingStoreParams> p) {
  start_next_kernel();
  const RingRun run = p.runs.data()[blockIdx.x];
  const int head = blockIdx.y;
  const int64_t offset = blockIdx.z * p.cache.value_offset;
  const auto* from =
      reinterpret_cast<const uint4*>(p.cache.key(run.from_page, head, run.first) + offset);
  auto* to = reinterpret_cast<uint4*>(p.cache.key(run.to_page, head, run.first) + offset);
  begin_work(blockIdx.z == 0 ? p.stamp : nullptr);
  for (int i = threadIdx.x; i < run.count * p.cache.position_stride / 16; i += kThreads) {
    to[i] = __ldcg(from + i);
  }
}

template <class T>
__device__ inline void gather_row(T* to, const T* from, int token, int count) {
  const auto* pieces = reinterpret_cast<const uint4*>(from + int64_t{token} * count);
  for (int i = threadIdx.x; i < count * sizeof(T) / 16; i += kThreads) {
    reinterpret_cast<uint4*>(to + int64_t{blockIdx.x} * count)[i] = __ldcg(pieces + i);
  }
}

__global__ void gather(const __grid_constant__ Stamped<GatherParams> p) {
  start_next_kernel();
  const int token = chosen_token(p.tokens);
  begin_work(p.stamp);
  for (int column = threadIdx.x * 8; column < p.from.width; column += kThreads * 8) {
    *reinterpret_cast<uint4*>(p.to.weighted.at(blockIdx.x, column)) =
        __ldcg(reinterpret_cast<const uint4*>(p.from.weighted.at(token, column)));
  }
  gather_row(p.to.values, p.from.values, token, p.from.width);
  gather_row(p.to.squares, p.from.squares, token, p.from.width / kTileRows);
  gather_row(p.gathered_side_inputs, p.side_inputs, token, p.side_stride);
}

struct Nothing {};

__global__ void marker(const Stamped<Nothing> p) { begin_work(p.stamp); }

}  // namespace

void run_resolve(Queue& queue, int rows, const ResolveParams& params) {
  launch(queue, "prepare", resolve, {dim3(rows), kThreads}, params);
}

void run_place(Queue& queue, int tokens, const PlaceParams& params) {
  launch(queue, "prepare", place, {dim3(tokens), params.frequency_count}, params);
}

void run_embed(Queue& queue, int tokens, const EmbedParams& params) {
  const dim3 grid(tokens, ceil_div(params.residual.width, 8 * kThreads));
  launch(queue, "prepare", embed, {grid, kThreads}, params);
}

void run_head_norm(Queue& queue, int tokens, const HeadNormParams& params) {
  const int heads =
      (params.heads.query_rows + 2 * params.heads.key_rows) >> params.heads.head_shift;
  const std::array kernels{head_norm<1>, head_norm<2>, head_norm<4>, head_norm<8>};
  launch(queue, "head norm", kernels[params.heads.head_shift - 6],
         {dim3(tokens, ceil_div(32 * heads, kThreads)), kThreads}, params);
}

void run_ring_store(Queue& queue, int runs, const RingStoreParams& params) {
  launch(queue, "ring store", ring_store, {dim3(runs, params.kv_heads, 2), kThreads}, params);
}

void run_gather(Queue& queue, int outputs, const GatherParams& params) {
  launch(queue, "gather", gather, {dim3(outputs), kThreads}, params);
}

void run_marker(Queue& queue, const char* name) {
  launch(queue, name, marker, {dim3(1), 32}, Nothing{});
}

}  // namespace treadle::cuda
