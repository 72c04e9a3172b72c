// The delta rule in chunks. With S the state before a chunk, d the decay from its start, b the
// strengths, and D[i, j] = d[i] / d[j] for j <= i and 0 elsewhere:
//
//   U = (I + (b K K' * D below the diagonal))^-1 b (V - d K S)     the values that are written
//   O = d Q S + (Q K' * D) U
//   S = d[last] S + K' (d[last] / d) U
//
// Only `scan` sees S and goes through a row in order. The kernels around it take every chunk at
// once. Operands are rounded to BF16, and S is kept in float32.

#include "backend/cuda/kernels/delta_inputs.cuh"
#include "backend/cuda/kernels/kernel_names.h"

namespace treadle::cuda {
namespace {

using Arguments = Stamped<DeltaParams>;

constexpr int kHistory = DeltaState::kHistory;
constexpr int kTokenBytes = kDeltaSize * sizeof(Bf16);
constexpr int kTileBytes = kDeltaChunk * kTokenBytes;
constexpr int kTokenBlocks = kDeltaChunk / 16;
constexpr int kKeyBlocks = kDeltaSize / 16;

/// A tile is one head of one chunk. Its 16-byte pieces are permuted, against bank conflicts.
__device__ inline int piece_offset(int token, int piece) {
  return token * kTokenBytes + (piece ^ token % 8) * 16;
}

__device__ inline std::byte* tile_of(const DeltaParams& p, int chunk, int head) {
  return reinterpret_cast<std::byte*>(p.tiles) +
         (int64_t{chunk} * p.weights.heads() + head) * kTileBytes;
}

/// 16 tokens by 16 dimensions of a tile. `x` and `y` have the first 8 tokens, and `x` and `z` the
/// first 8 dimensions.
template <bool kTransposed = false>
__device__ inline uint4 load_block(uint32_t tile, int token_block, int key_block) {
  const int lane = lane_id();
  return load_matrices<kTransposed>(
      tile + token_block * 16 * kTokenBytes +
      piece_offset(lane / 16 * 8 + lane % 8, 2 * key_block + lane / 8 % 2));
}

/// 8 sums += a * b', where b is a block as `load_block` gives it.
__device__ inline void multiply_block(float* sums, const uint4& a, const uint4& b) {
  mma(sums, a, b.x, b.y);
  mma(sums + 4, a, b.z, b.w);
}

/// The sums of a block, as the first operand of another product.
__device__ inline uint4 pack_block(const float* sums) {
  return {pack_bf16(sums[0], sums[1]), pack_bf16(sums[2], sums[3]), pack_bf16(sums[4], sums[5]),
          pack_bf16(sums[6], sums[7])};
}

/// Turns a first operand into a second one, or back.
__device__ inline uint4 swap_roles(const uint4& block) {
  return {block.x, block.z, block.y, block.w};
}

__device__ constexpr int triangle_block(int row, int column) {
  return row * (row + 1) / 2 + column;
}

template <int kBytes, int kThreads>
__device__ inline void copy_to_shared(uint32_t to, const void* from) {
#pragma unroll
  for (int first = 0; first < kBytes; first += 16 * kThreads) {
    const int offset = first + 16 * threadIdx.x;
    if (first + 16 * kThreads > kBytes && offset >= kBytes) break;
    copy_async<16>(to + offset, static_cast<const std::byte*>(from) + offset);
  }
}

/// In the kernels at either end, a thread has one piece of each of 8 tokens in a tile.
constexpr int kPieceThreads = 128;
constexpr int kPieceTokens = 8;
__device__ inline int own_piece() { return threadIdx.x % 16; }
__device__ inline int own_first_token() { return threadIdx.x / 16 * kPieceTokens; }

/// The inputs that a head's convolution saw before a row's first chunk.
__device__ inline const Bf16* remembered(const DeltaParams& p, int slot, int head, int entry) {
  const DeltaWeights& weights = p.weights;
  const int part = min(head / weights.key_heads, 2);
  const int index = head - part * weights.key_heads;
  const int value_head = part == 2 ? index : index * (weights.value_heads / weights.key_heads);
  return state_of(p, slot, value_head).inputs[entry][part];
}

/// Makes a tile: convolves a head, and gives queries and keys their lengths.
__global__ __launch_bounds__(kPieceThreads) void mix(const __grid_constant__ Arguments p) {
  start_next_kernel();
  const int head = blockIdx.x;
  const DeltaChunk chunk = p.chunks.data()[blockIdx.y];
  const bool starts_sequence = __ldcg(p.positions + chunk.first_token) == 0;
  float4 taps[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) taps[i] = p.weights.taps[head * kDeltaSize + own_piece() * 8 + i];
  begin_work(p.stamp);

  uint4 inputs[kHistory + kPieceTokens] = {};
#pragma unroll
  for (int i = 0; i < kHistory + kPieceTokens; ++i) {
    const int token = own_first_token() + i - kHistory;
    const Bf16* from = head_input(p, chunk.first_token + token, head);
    if (i < kHistory && token < 0) {
      if (starts_sequence) continue;
      if (chunk.index == 0) from = remembered(p, chunk.slot, head, i);
    }
    inputs[i] = __ldcg(reinterpret_cast<const uint4*>(from) + own_piece());
  }
#pragma unroll
  for (int i = 0; i < kPieceTokens; ++i) {
    Octet mixed;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const auto input = [&](int tap) { return Octet::widen(inputs[i + tap]).values[j]; };
      mixed.values[j] = convolve(taps[j], input(0), input(1), input(2), input(3));
    }
    if (head < 2 * p.weights.key_heads) {
      mixed = mixed * (unit_factor(sum_over_lanes<16>(mixed.squares())) *
                       (head < p.weights.key_heads ? kQueryScale : 1));
    }
    *reinterpret_cast<uint4*>(tile_of(p, blockIdx.y, head) +
                              piece_offset(own_first_token() + i, own_piece())) = mixed.narrow();
  }
}

/// A thread's column of (I + lower)^-1 * diagonal, by forward substitution.
__device__ inline void invert(ChunkTerms& terms, const float (*lower)[kDeltaChunk + 8],
                              float diagonal) {
  const int own = threadIdx.x;
  auto* target = reinterpret_cast<uint16_t*>(&terms.inverse[own / 16][own % 8 / 2]) +
                 own % 16 / 8 * 2 + own % 2;
  float column[kDeltaChunk];
#pragma unroll
  for (int row = 0; row < kDeltaChunk; ++row) {
    float sums[2] = {row == own ? diagonal : 0, 0};
#pragma unroll
    for (int first = 0; first < kDeltaChunk; first += 4) {
      if (first >= row) break;
      const float4 quad = *reinterpret_cast<const float4*>(&lower[row][first]);
      const float factors[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < row) sums[i % 2] = fmaf(-factors[i], column[first + i], sums[i % 2]);
      }
    }
    column[row] = sums[0] + sums[1];
    const int words = (triangle_block(row / 16, 0) * 32 + row % 8 * 4) * 4 + row % 16 / 8 * 2;
    store_if(own / 16 <= row / 16, target + 2 * words, uint16_t(pack_bf16(column[row], 0)));
  }
}

/// Works out the terms of one value head in one chunk. A thread has a token, and each of the two
/// warps has half of the triangle's blocks.
__global__ __launch_bounds__(kDeltaChunk) void solve(const __grid_constant__ Arguments p) {
  constexpr int kOwnBlocks = ChunkTerms::kBlocks / 2;
  __shared__ __align__(128) union {
    std::byte tiles[2][kTileBytes];
    float lower[kDeltaChunk][kDeltaChunk + 8];
  } shared;
  __shared__ float log_decays[kDeltaChunk];
  __shared__ float strengths[kDeltaChunk];
  start_next_kernel();
  const int head = blockIdx.x;
  const int own = threadIdx.x;
  const int lane = lane_id();
  const int first_token = p.chunks.data()[blockIdx.y].first_token;
  const HeadGates gates(p.weights, head);
  ChunkTerms& terms = p.terms[blockIdx.y * p.weights.value_heads + head];
  const uint32_t queries = __cvta_generic_to_shared(shared.tiles);
  const uint32_t keys = queries + kTileBytes;
  begin_work(p.stamp);

  copy_to_shared<kTileBytes, kDeltaChunk>(queries,
                                          tile_of(p, blockIdx.y, head_of(p.weights, head, 0)));
  copy_to_shared<kTileBytes, kDeltaChunk>(keys,
                                          tile_of(p, blockIdx.y, head_of(p.weights, head, 1)));
  commit_copies();
  const GateInputs inputs = load_gates(p, first_token + own, head);
  float log_decay = gates.log2_decay(inputs);
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, log_decay, step);
    if (lane >= step) log_decay += earlier;
  }
  if (own < 32) log_decays[own] = log_decay;
  __syncthreads();
  if (own >= 32) log_decays[own] = log_decay += log_decays[31];
  strengths[own] = gates.strength(inputs);
  wait_for_copies<0>();
  __syncthreads();
  terms.from_start[own] = exp2_fast(log_decay);
  terms.to_end[own] = exp2_fast(log_decays[kDeltaChunk - 1] - log_decay);

  const auto block_of = [&](int i) {
    const int block = own / 32 * kOwnBlocks + i;
    const int row = (block >= 1) + (block >= 3) + (block >= 6);
    return int2{row, block - triangle_block(row, 0)};
  };
  const auto element_of = [&](int2 block, int j) {
    return int2{block.x * 16 + j / 2 % 2 * 8 + lane / 4,
                block.y * 16 + j / 4 * 8 + lane % 4 * 2 + j % 2};
  };
  float overlaps[kOwnBlocks][8] = {};
#pragma unroll
  for (int i = 0; i < kOwnBlocks; ++i) {
    const int2 block = block_of(i);
    float scores[8] = {};
#pragma unroll
    for (int k = 0; k < kKeyBlocks; ++k) {
      const uint4 earlier = load_block(keys, block.y, k);
      multiply_block(overlaps[i], swap_roles(load_block(keys, block.x, k)), earlier);
      multiply_block(scores, swap_roles(load_block(queries, block.x, k)), earlier);
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const auto [row, column] = element_of(block, j);
      const float decay = column <= row ? exp2_fast(log_decays[row] - log_decays[column]) : 0;
      scores[j] *= decay;
      overlaps[i][j] *= decay * strengths[row];
    }
    terms.scores[triangle_block(block.x, block.y)][lane] = swap_roles(pack_block(scores));
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kOwnBlocks * 8; i += 2) {
    const auto [row, column] = element_of(block_of(i / 8), i % 8);
    *reinterpret_cast<float2*>(&shared.lower[row][column]) = {overlaps[i / 8][i % 8],
                                                              overlaps[i / 8][i % 8 + 1]};
  }
  __syncthreads();
  invert(terms, shared.lower, strengths[own]);
}

constexpr int kScanWarps = 4;
constexpr int kScanThreads = 32 * kScanWarps;
constexpr int kScanParts = kDeltaSize / (16 * kScanWarps);
constexpr int kStageBytes = 2 * kTileBytes + sizeof(ChunkTerms);
constexpr int kScanBytes = 2 * (kStageBytes + sizeof(uint64_t));  ///< With a barrier for each.

/// Two stages of shared memory that chunks take in turn: queries, keys and terms. The copy engine
/// fills them where there is one, since a warp that copies cannot multiply meanwhile.
template <bool kBulk>
class ChunkStages {
 public:
  /// Made by the whole block.
  __device__ explicit ChunkStages(std::byte* shared) : shared_(shared) {
    if (kBulk && threadIdx.x < 2) {
      barrier_init(barrier(threadIdx.x), 1);
      fence_async_proxy();
    }
    __syncthreads();
  }

  __device__ const std::byte* stage(int chunk) const { return shared_ + chunk % 2 * kStageBytes; }

  __device__ void fetch(int chunk, const void* queries, const void* keys, const void* terms) const {
    if (kBulk && threadIdx.x > 0) return;
    if (kBulk) barrier_expect(barrier(chunk), kStageBytes);
    copy<kTileBytes>(chunk, 0, queries);
    copy<kTileBytes>(chunk, kTileBytes, keys);
    copy<sizeof(ChunkTerms)>(chunk, 2 * kTileBytes, terms);
    if (!kBulk) commit_copies();
  }

  /// Called by the whole block. The other stage is then free.
  __device__ void wait(int chunk) const {
    kBulk ? barrier_wait(barrier(chunk), chunk / 2 % 2) : wait_for_copies<0>();
    __syncthreads();
  }

 private:
  __device__ uint32_t barrier(int chunk) const {
    return __cvta_generic_to_shared(shared_) + 2 * kStageBytes + chunk % 2 * sizeof(uint64_t);
  }

  template <int kCount>
  __device__ void copy(int chunk, int offset, const void* from) const {
    const uint32_t to = __cvta_generic_to_shared(stage(chunk)) + offset;
    kBulk ? copy_bulk(to, from, kCount, barrier(chunk), kEvictNormally)
          : copy_to_shared<kCount, kScanThreads>(to, from);
  }

  std::byte* shared_;
};

/// A warp's 16 values of a head, by all 64 tokens or all 128 keys. They are the rows of every
/// product, so that one product's sums are the next one's first operand.
template <int kBlocks>
struct Strip {
  float sums[kBlocks][8];
};
using TokenStrip = Strip<kTokenBlocks>;

/// strip += operand * triangle'
__device__ inline void multiply_triangle(TokenStrip& strip, const TokenStrip& operand,
                                         uint32_t triangle) {
#pragma unroll
  for (int column = 0; column < kTokenBlocks; ++column) {
    const uint4 block = pack_block(operand.sums[column]);
#pragma unroll
    for (int row = 0; row < kTokenBlocks; ++row) {
      if (row < column) continue;
      multiply_block(strip.sums[row], block,
                     load_shared(triangle + (triangle_block(row, column) * 32 + lane_id()) * 16));
    }
  }
}

__device__ inline void scale_tokens(TokenStrip& strip, const float* factors) {
#pragma unroll
  for (int i = 0; i < kTokenBlocks * 8; ++i) {
    strip.sums[i / 8][i % 8] *= factors[i / 4 * 8 + lane_id() % 4 * 2 + i % 2];
  }
}

/// Takes a chunk into the state, and gives its outputs. A lane has `values` of token 8i + lane / 4.
__device__ inline TokenStrip take_chunk(Strip<kKeyBlocks>& state, const std::byte* stage,
                                        const uint2 (&values)[2 * kTokenBlocks]) {
  const auto& terms = *reinterpret_cast<const ChunkTerms*>(stage + 2 * kTileBytes);
  const uint32_t queries = __cvta_generic_to_shared(stage);
  const uint32_t keys = queries + kTileBytes;
  TokenStrip errors{};
  TokenStrip outputs{};
#pragma unroll
  for (int k = 0; k < kKeyBlocks; ++k) {
    const uint4 block = pack_block(state.sums[k]);
#pragma unroll
    for (int t = 0; t < kTokenBlocks; ++t) {
      multiply_block(errors.sums[t], block, load_block(keys, t, k));
      multiply_block(outputs.sums[t], block, load_block(queries, t, k));
    }
  }
  scale_tokens(errors, terms.from_start);
  scale_tokens(outputs, terms.from_start);
#pragma unroll
  for (int i = 0; i < 4 * kTokenBlocks; ++i) {
    const float2 pair = unpack_bf16(transpose(i % 2 ? values[i / 2].y : values[i / 2].x));
    float* error = errors.sums[i / 4] + i % 4 * 2;
    error[0] = pair.x - error[0];
    error[1] = pair.y - error[1];
  }

  TokenStrip written{};
  multiply_triangle(written, errors, __cvta_generic_to_shared(terms.inverse));
  multiply_triangle(outputs, written, __cvta_generic_to_shared(terms.scores));

  scale_tokens(written, terms.to_end);
  const float decay = terms.from_start[kDeltaChunk - 1];
#pragma unroll
  for (int i = 0; i < kKeyBlocks * 8; ++i) state.sums[i / 8][i % 8] *= decay;
#pragma unroll
  for (int t = 0; t < kTokenBlocks; ++t) {
    const uint4 block = pack_block(written.sums[t]);
#pragma unroll
    for (int k = 0; k < kKeyBlocks; ++k) {
      multiply_block(state.sums[k], block, swap_roles(load_block<true>(keys, t, k)));
    }
  }
  return outputs;
}

/// Leaves the state ready for the token after this chunk. A thread has a channel.
__device__ inline void remember(const DeltaParams& p, DeltaState& state, int head, int end_token) {
  Loaded inputs[kHistory * 3];
#pragma unroll
  for (int i = 0; i < kHistory * 3; ++i) {
    const Bf16* from = head_input(p, end_token - kHistory + i / 3, head_of(p.weights, head, i % 3));
    inputs[i] = Loaded::from(from + threadIdx.x);
  }
#pragma unroll
  for (int i = 0; i < kHistory * 3; ++i)
    state.inputs[i / 3][i % 3][threadIdx.x] = inputs[i].stored();
  if (threadIdx.x == 0) state.position = __ldcg(p.positions + end_token - 1) + 1;
}

/// Takes some values of one head through a row's chunks. Outputs replace the values in their tile.
///
/// A warp's values are in the order that makes a lane's four of one token adjacent.
template <bool kBulk>
__global__ __launch_bounds__(kScanThreads, 2) void scan(const __grid_constant__ Arguments p) {
  static_assert(kScanThreads == kDeltaSize);
  extern __shared__ __align__(1024) std::byte shared[];
  start_next_kernel();
  const int head = blockIdx.x / kScanParts;
  const int first_value = (blockIdx.x % kScanParts * kScanWarps + threadIdx.x / 32) * 16;
  const int lane = lane_id();
  const int first = p.first_chunks.data()[blockIdx.y];
  const DeltaChunk row = p.chunks.data()[first];
  const bool starts_sequence = __ldcg(p.positions + row.first_token) == 0;

  const auto stored_pair = [&](int slot, int i) {
    const int key = i / 2 * 8 + lane % 4 * 2;
    const int value = first_value + lane / 8 * 4 + i % 2 * 2 + lane / 4 % 2;
    return reinterpret_cast<float2*>(&state_of(p, slot, head).matrix[key / 4][value]) + lane % 2;
  };
  Strip<kKeyBlocks> state;
#pragma unroll
  for (int i = 0; i < 4 * kKeyBlocks; ++i) {
    const float2 pair = starts_sequence ? float2{} : __ldcg(stored_pair(row.slot, i));
    state.sums[i / 4][i % 4 * 2] = pair.x;
    state.sums[i / 4][i % 4 * 2 + 1] = pair.y;
  }

  const std::byte* queries = tile_of(p, first, head_of(p.weights, head, 0));
  const std::byte* keys = tile_of(p, first, head_of(p.weights, head, 1));
  std::byte* own_values = tile_of(p, first, head_of(p.weights, head, 2)) +
                          piece_offset(lane / 4, first_value / 8 + lane % 4 / 2) + lane % 2 * 8;
  const int64_t chunk_bytes = p.weights.heads() * kTileBytes;
  const auto values_of = [&](int chunk, int group) {
    return reinterpret_cast<uint2*>(own_values + chunk * chunk_bytes + group * 8 * kTokenBytes);
  };
  const ChunkStages<kBulk> stages(shared);
  uint2 next_values[2 * kTokenBlocks];
  const auto fetch = [&](int chunk) {
#pragma unroll
    for (int i = 0; i < 2 * kTokenBlocks; ++i) next_values[i] = __ldcg(values_of(chunk, i));
    stages.fetch(chunk, queries + chunk * chunk_bytes, keys + chunk * chunk_bytes,
                 p.terms + (first + chunk) * p.weights.value_heads + head);
  };
  begin_work(p.stamp);
  fetch(0);
  const auto save = [&](int slot, int chunks) {
#pragma unroll
    for (int i = 0; i < 4 * kKeyBlocks; ++i) {
      *stored_pair(slot, i) = {state.sums[i / 4][i % 4 * 2], state.sums[i / 4][i % 4 * 2 + 1]};
    }
    if (blockIdx.x % kScanParts > 0) return;
    remember(p, state_of(p, slot, head), head, row.first_token + chunks * kDeltaChunk);
  };

#pragma unroll 1
  for (int chunk = 0; chunk < row.count; ++chunk) {
    stages.wait(chunk);
    uint2 values[2 * kTokenBlocks];
#pragma unroll
    for (int i = 0; i < 2 * kTokenBlocks; ++i) values[i] = next_values[i];
    if (chunk + 1 < row.count) fetch(chunk + 1);
    const TokenStrip outputs = take_chunk(state, stages.stage(chunk), values);
#pragma unroll
    for (int t = 0; t < kTokenBlocks; ++t) {
      const uint4 block = pack_block(outputs.sums[t]);
      *values_of(chunk, 2 * t) = {transpose(block.x), transpose(block.y)};
      *values_of(chunk, 2 * t + 1) = {transpose(block.z), transpose(block.w)};
    }
    if (chunk + 1 == row.snapshot_after) save(row.snapshot_slot, chunk + 1);
  }
  save(row.slot, row.count);
}

/// Normalises and gates the outputs of one value head in one chunk.
__global__ __launch_bounds__(kPieceThreads) void finish(const __grid_constant__ Arguments p) {
  start_next_kernel();
  const int head = blockIdx.x;
  const int first_token = p.chunks.data()[blockIdx.y].first_token + own_first_token();
  const Octet norm_weight = Octet::load(p.weights.norm_weight + own_piece() * 8);
  const std::byte* tile = tile_of(p, blockIdx.y, head_of(p.weights, head, 2));
  begin_work(p.stamp);

  uint4 outputs[kPieceTokens];
  uint4 gates[kPieceTokens];
#pragma unroll
  for (int i = 0; i < kPieceTokens; ++i) {
    const Bf16* gate = head_input(p, first_token + i, head_of(p.weights, head, 3));
    gates[i] = __ldcg(reinterpret_cast<const uint4*>(gate) + own_piece());
    outputs[i] = __ldcg(
        reinterpret_cast<const uint4*>(tile + piece_offset(own_first_token() + i, own_piece())));
  }
#pragma unroll
  for (int i = 0; i < kPieceTokens; ++i) {
    Octet output = Octet::widen(outputs[i]);
    output = output * norm_weight *
             rms_factor(sum_over_lanes<16>(output.squares()), kDeltaSize, p.weights.norm_epsilon);
#pragma unroll
    for (int j = 0; j < 8; ++j) output.values[j] *= silu(Octet::widen(gates[i]).values[j]);
    output.store(p.output.at(first_token + i, head * kDeltaSize + own_piece() * 8));
  }
}

}  // namespace

void run_delta_chunks(Queue& queue, const DeltaGrid& grid, const DeltaParams& params) {
  const int heads = params.weights.value_heads;
  launch(queue, "delta convolution", mix,
         {dim3(params.weights.heads(), grid.chunks), kPieceThreads}, params);
  launch(queue, "delta solve", solve, {dim3(heads, grid.chunks), kDeltaChunk}, params);
  launch(queue, kernel_names::kDeltaScan, device_traits().hopper ? scan<true> : scan<false>,
         {dim3(heads * kScanParts, grid.first_chunks), kScanThreads, kScanBytes}, params);
  launch(queue, "delta norm", finish, {dim3(heads, grid.chunks), kPieceThreads}, params);
}

}  // namespace treadle::cuda
