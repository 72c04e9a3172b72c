// The delta rule's recurrence, with everything around it, in one kernel.

#include "backend/cuda/kernels/delta_inputs.cuh"
#include "backend/cuda/kernels/epilogue.cuh"
#include "backend/cuda/kernels/kernel_names.h"

namespace treadle::cuda {
namespace {

constexpr int kQuads = kDeltaSize / 4;
constexpr int kHistory = DeltaState::kHistory;

struct RecurrenceParams : DeltaParams {
  bool state_is_ready;  ///< Earlier steps wrote it, so it can be fetched at once.
};

/// A thread's channel of one token's query, key and value.
struct Channels {
  Loaded parts[3];

  __device__ static Channels load(const DeltaState& state, int entry) {
    const auto part = [&](int i) { return Loaded::from(&state.inputs[entry][i][threadIdx.x]); };
    return {{part(0), part(1), part(2)}};
  }

  __device__ void store(DeltaState& state, int entry) const {
#pragma unroll
    for (int i = 0; i < 3; ++i) state.inputs[entry][i][threadIdx.x] = parts[i].stored();
  }
};

struct TokenInput {
  Channels channels;
  Loaded output_gate;
  GateInputs gates;
};

/// A sum over the block: every thread adds, and reads after a barrier.
class alignas(16) BlockSum {
 public:
  __device__ void add(float value) {
    const float sum = sum_over_lanes<32>(value);
    if (lane_id() == 0) warps_[threadIdx.x / 32] = sum;
  }

  __device__ float total() const { return (warps_[0] + warps_[1]) + (warps_[2] + warps_[3]); }

 private:
  float warps_[kDeltaSize / 32];
};

/// What the threads share of one token. Its query and key do not have their lengths yet.
struct Exchange {
  float4 query[kQuads];
  float4 key[kQuads];
  BlockSum query_squares, key_squares, overlap, output_squares;
};

/// A thread's part of the matrix: a quarter of the keys, for 4 of its warp's 32 values. That takes
/// a quarter of the reads of shared memory that one value for all the keys would.
class MatrixPart {
 public:
  __device__ void load(const DeltaState& state) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i)
      quads_[i] = __ldcg(&state.matrix[key_quad(i / 4)][value(i % 4)]);
  }

  __device__ void store(DeltaState& state) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) state.matrix[key_quad(i / 4)][value(i % 4)] = quads_[i];
  }

  /// The whole matrix times a vector of keys. Thread i gets value i.
  __device__ float times(const float4 (&vector)[kQuads]) const {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const auto [x, y, z, w] = vector[key_quad(i / 4)];
      const float4& own = quads_[i];
      sums[i % 4] = fmaf(own.w, w, fmaf(own.z, z, fmaf(own.y, y, fmaf(own.x, x, sums[i % 4]))));
    }
    return sum_over_rows<4, 8>(sums);
  }

  /// matrix = matrix * decay + key * changes', where thread i has change i.
  __device__ void update(float decay, const float4 (&key)[kQuads], float change) {
    float changes[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) changes[i] = __shfl_sync(kAllLanes, change, value(i) % 32);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 keys = key[key_quad(i / 4)];
      const auto next = [&](float old, float own) {
        return fmaf(old, decay, own * changes[i % 4]);
      };
      float4& own = quads_[i];
      own = {next(own.x, keys.x), next(own.y, keys.y), next(own.z, keys.z), next(own.w, keys.w)};
    }
  }

 private:
  __device__ static int key_quad(int i) { return 4 * i + lane_id() / 8; }
  __device__ static int value(int i) { return threadIdx.x / 32 * 32 + 8 * i + lane_id() % 8; }

  float4 quads_[kQuads] = {};
};

/// Called by the whole block. Takes one token into the matrix, and gives a thread's output.
__device__ inline float take_token(MatrixPart& matrix, Exchange& shared, const float (&mixed)[3],
                                   float decay, float strength) {
  const auto [query, key, value] = mixed;
  reinterpret_cast<float*>(shared.query)[threadIdx.x] = query;
  reinterpret_cast<float*>(shared.key)[threadIdx.x] = key;
  shared.query_squares.add(query * query);
  shared.key_squares.add(key * key);
  shared.overlap.add(query * key);
  __syncthreads();

  const float key_factor = unit_factor(shared.key_squares.total());
  const float change =
      strength * key_factor * fmaf(-decay * key_factor, matrix.times(shared.key), value);
  const float output = fmaf(shared.overlap.total(), change, decay * matrix.times(shared.query)) *
                       (unit_factor(shared.query_squares.total()) * kQueryScale);
  shared.output_squares.add(output * output);
  matrix.update(decay, shared.key, change);
  __syncthreads();
  return output;
}

/// A block for each value head of each run, and a thread for each channel. Tokens are
/// numbered from the run's first: the drafts that it keeps of the last row come before 0.
__global__ __launch_bounds__(kDeltaSize,
                             2) void recur(const __grid_constant__ Stamped<RecurrenceParams> p) {
  __shared__ Exchange exchange;
  start_next_kernel();
  if (blockIdx.y >= p.runs.size()) return;
  const DeltaRun run = p.runs.data()[blockIdx.y];
  const DeltaWeights& weights = p.weights;
  const int head = blockIdx.x;
  const int own = threadIdx.x;
  int channels[4];
  float4 taps[3];
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    channels[part] = head_of(weights, head, part) * kDeltaSize + own;
    if (part < 3) taps[part] = weights.taps[channels[part]];
  }
  const HeadGates gates(weights, head);
  const float norm_weight = weights.norm_weight[own];
  const int start = __ldcg(p.positions + run.first_token);
  if (!p.state_is_ready) wait_for_inputs();

  DeltaState& state = state_of(p, run.slot, head);
  MatrixPart matrix;
  Channels history[kHistory] = {};
  int pending = 0;
  if (start > 0) {
    pending = start - __ldcg(&state.position);
#pragma unroll
    for (int i = 0; i < kHistory; ++i) history[i] = Channels::load(state, i);
    matrix.load(state);
  }

  const auto load = [&](int token) -> TokenInput {
    if (token < 0) {
      const Bf16* pair = state.draft_gates[pending + token];
      return {Channels::load(state, kHistory + pending + token),
              {},
              {Loaded::from(pair), Loaded::from(pair + 1)}};
    }
    if (token == 0) begin_work(p.stamp);
    const int at = run.first_token + token;
    const auto part = [&](int i) { return Loaded::from(head_input(p, at, 0) + channels[i]); };
    return {{{part(0), part(1), part(2)}}, part(3), load_gates(p, at, head)};
  };

  const int kept = run.count - run.drafts;
  TokenInput next = load(-pending);
#pragma unroll 1
  for (int token = -pending;; ++token) {
    if (token == kept) {
      matrix.store(state);
#pragma unroll
      for (int i = 0; i < kHistory; ++i) history[i].store(state, i);
    }
    if (token == run.count) break;
    const TokenInput input = next;
    if (token + 1 < run.count) next = load(token + 1);

    float mixed[3];
#pragma unroll
    for (int part = 0; part < 3; ++part) {
      const auto of = [&](const Channels& each) { return each.parts[part].value(); };
      mixed[part] =
          convolve(taps[part], of(history[0]), of(history[1]), of(history[2]), of(input.channels));
    }
    history[0] = history[1], history[1] = history[2], history[2] = input.channels;
    const float output =
        take_token(matrix, exchange, mixed, exp2_fast(gates.log2_decay(input.gates)),
                   gates.strength(input.gates));
    if (token < 0) continue;

    const float factor =
        rms_factor(exchange.output_squares.total(), kDeltaSize, weights.norm_epsilon);
    const float gated = output * factor * norm_weight * silu(input.output_gate.value());
    p.output.at(run.first_token + token, head * kDeltaSize + own)->bits = pack_bf16(gated, 0);
    if (token < kept) continue;
    input.channels.store(state, kHistory + token - kept);
    if (own < 2) {
      state.draft_gates[token - kept][own] =
          (own == 0 ? input.gates.decay : input.gates.strength).stored();
    }
  }
  if (own == 0) state.position = start + kept;
}

}  // namespace

void run_delta_net(Queue& queue, const DeltaGrid& grid, const DeltaParams& params) {
  if (grid.chunks > 0) run_delta_chunks(queue, grid, params);
  if (grid.runs == 0) return;
  launch(queue, kernel_names::kDeltaRecurrence, recur,
         {dim3(params.weights.value_heads, grid.runs), kDeltaSize},
         RecurrenceParams{params, grid.chunks == 0});
}

}  // namespace treadle::cuda
