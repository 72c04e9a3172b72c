#include "backend/cuda/kernels/pointwise.h"

#include "backend/cuda/kernels/epilogue.cuh"
#include "backend/cuda/kernels/residual.cuh"
#include "backend/cuda/kernels/stamped.cuh"
#include "base/integers.h"

namespace treadle::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kBlockColumns = 8 * kThreads;
/// Holds a block to the registers that a host and its guest leave.
constexpr int kBlocksThatFit = 8;

LaunchShape by_octets(int tokens, int columns) {
  return {dim3(tokens, ceil_div(columns, kBlockColumns)), kThreads};
}

__device__ inline int own_column() { return blockIdx.y * kBlockColumns + threadIdx.x * 8; }

/// Called once, by the whole block.
template <int kCount>
__device__ inline void sum_over_block(float (&values)[kCount]) {
  __shared__ float sums[kCount][kThreads / 32];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float sum = sum_over_lanes<32>(values[i]);
    if (lane_id() == 0) sums[i][threadIdx.x / 32] = sum;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    values[i] = (sums[i][0] + sums[i][1]) + (sums[i][2] + sums[i][3]);
}

/// A thread's share of a row's sum of squares.
__device__ inline float row_squares(const Bf16* row, int width) {
  constexpr int kBatch = 6;
  float sum = 0;
#pragma unroll 1
  for (int first = threadIdx.x * 8; first < width; first += kBatch * kBlockColumns) {
    uint4 pieces[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int column = first + i * kBlockColumns;
      if (column < width) pieces[i] = __ldcg(reinterpret_cast<const uint4*>(row + column));
    }
#pragma unroll
    for (const uint4& piece : pieces) sum += Octet::widen(piece).squares();
  }
  return sum;
}

/// Every block of a join sums its whole token, which is quicker than waiting for the others' sums.
/// So a token's blocks are adjacent, and share those reads in the L2 cache.
struct JoinPlace {
  int token;
  int64_t first;  ///< The token's first element.
  int column;     ///< Spare threads repeat the last.
  bool real;

  __device__ explicit JoinPlace(int width) {
    const unsigned blocks = ceil_div(width, kBlockColumns);
    const int own = blockIdx.x % blocks * kBlockColumns + threadIdx.x * 8;
    token = blockIdx.x / blocks;
    first = int64_t{token} * width;
    column = min(own, width - 8);
    real = own < width;
  }
};

/// For one branch with no norm of its own.
__global__ __launch_bounds__(kThreads, kBlocksThatFit) void join(
    const __grid_constant__ Stamped<JoinParams> p) {
  start_next_kernel();
  const Residual& stream = p.residual;
  const auto [token, first, column, real] = JoinPlace(stream.width);
  const Bf16* row = p.branches[0].rows + first;
  const Octet weight = Octet::load(p.norm.weight + column);
  const Octet next_weight = Octet::load(stream.norm_weight + column);
  begin_work(p.stamp);
  Octet sum = Octet::load(stream.values + first + column);
  const uint4 own = __ldcg(reinterpret_cast<const uint4*>(row + column));
  float squares[] = {row_squares(row, p.width)};
  sum_over_block(squares);
  if (!real) return;
  sum.add(Octet::widen(own) * weight, rms_factor(squares[0], p.width, p.norm.epsilon));
  store_residual(stream, token, column, sum * p.scale, next_weight);
}

__device__ inline Octet load_weight(const DeviceNorm& norm, int column) {
  return norm ? Octet::load(norm.weight + column) : Octet{{1, 1, 1, 1, 1, 1, 1, 1}};
}

/// Eight columns of both branches. They are zeros for a branch that is absent, or if not `real`.
struct BranchOctets {
  uint4 values[2] = {};
  Octet weights[2];

  __device__ BranchOctets(const JoinParams& p, int64_t first, int column, bool real) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto& [rows, norm] = p.branches[i];
      weights[i] = load_weight(norm, real ? column : 0);
      if (real && rows != nullptr) {
        values[i] = __ldcg(reinterpret_cast<const uint4*>(rows + first + column));
      }
    }
  }

  __device__ Octet weighted(int i) const { return Octet::widen(values[i]) * weights[i]; }

  /// Adds to the squares of each branch, to those with its weight, and to the two's product.
  __device__ void add_to(float (&sums)[5]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      sums[i] += Octet::widen(values[i]).squares();
      sums[2 + i] += weighted(i).squares();
    }
    sums[4] += weighted(0).dot(weighted(1));
  }
};

/// The length of a sum follows from its terms' lengths and product, so one pass serves all norms.
__global__ __launch_bounds__(kThreads,
                             3) void join_branches(const __grid_constant__ Stamped<JoinParams> p) {
  start_next_kernel();
  const Residual& stream = p.residual;
  const JoinPlace place(stream.width);
  const Octet weight = load_weight(p.norm, place.column);
  const Octet next_weight = Octet::load(stream.norm_weight + place.column);
  begin_work(p.stamp);
  Octet sum = Octet::load(stream.values + place.first + place.column);
  const BranchOctets own(p, place.first, place.column, true);
  float sums[5] = {};
#pragma unroll 1
  for (int first = threadIdx.x * 8; first < p.width; first += 3 * kBlockColumns) {
    const auto load = [&](int i) {
      const int column = first + i * kBlockColumns;
      return BranchOctets(p, place.first, column, column < p.width);
    };
    const BranchOctets batch[] = {load(0), load(1), load(2)};
#pragma unroll
    for (const BranchOctets& octets : batch) octets.add_to(sums);
  }
  sum_over_block(sums);
  if (!place.real) return;

  const auto factor = [&](const DeviceNorm& norm, float squares) {
    return norm ? rms_factor(squares, p.width, norm.epsilon) : 1;
  };
  const float a = factor(p.branches[0].norm, sums[0]);
  const float b = factor(p.branches[1].norm, sums[1]);
  Octet output = own.weighted(0) * a;
  output.add(own.weighted(1), b);
  sum.add(output * weight,
          factor(p.norm, fabsf(a * a * sums[2] + b * b * sums[3] + 2 * a * b * sums[4])));
  store_residual(stream, place.token, place.column, sum * p.scale, next_weight);
}

__global__ void reweigh(const __grid_constant__ Stamped<Residual> p) {
  start_next_kernel();
  const int column = own_column();
  if (column >= p.width) return;
  const Octet weight = Octet::load(p.norm_weight + column);
  begin_work(p.stamp);
  const Octet values = Octet::load(p.values + int64_t{blockIdx.x} * p.width + column);
  (values * weight).store(p.weighted.at(blockIdx.x, column));
}

__global__ void activation(const __grid_constant__ Stamped<ActivationParams> p) {
  start_next_kernel();
  const int64_t token = blockIdx.x;
  const int column = own_column();
  if (column >= p.gate_stride) return;
  begin_work(p.stamp);
  Octet output{};
  if (column < p.columns) {
    const Octet gates = Octet::load(p.gates + token * p.gate_stride + column);
    const Octet values = Octet::load(p.values + token * p.value_stride + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      output.values[i] = activate(p.activation, {gates.values[i], values.values[i]});
    }
  }
  output.store(p.output.at(token, column));
}

/// A warp for each vector.
__global__ void side_inputs(const __grid_constant__ Stamped<SideInputParams> p) {
  start_next_kernel();
  const int first = (blockIdx.y * kThreads + threadIdx.x) / 32 * p.size;
  if (first >= p.count * p.size) return;
  const TokenId id = __ldcg(p.tokens + blockIdx.x);
  Bf16* vector = p.rows + int64_t{blockIdx.x} * p.row_stride + first;
  begin_work(p.stamp);
  float squares = 0;
  for (int column = lane_id() * 8; column < p.size; column += 32 * 8) {
    squares += Octet::load(vector + column).squares();
  }
  const float factor = rms_factor(sum_over_lanes<32>(squares), p.size, p.norm.epsilon);
  for (int column = lane_id() * 8; column < p.size; column += 32 * 8) {
    Octet sum = embedding_octet(p.table, id, first + column) * p.table_scale;
    sum.add(Octet::load(vector + column) * Octet::load(p.norm.weight + column), factor);
    sum.store(vector + column);
  }
}

__global__ void cap(const __grid_constant__ Stamped<CapParams> p) {
  start_next_kernel();
  if (own_column() >= p.row_stride) return;
  float* own = p.logits + int64_t{blockIdx.x} * p.row_stride + own_column();
  const float inverse = 1 / p.cap;
  begin_work(p.stamp);
  Octet logits = Octet::load(own);
#pragma unroll
  for (float& logit : logits.values) logit = p.cap * tanhf(logit * inverse);
  *reinterpret_cast<Octet*>(own) = logits;
}

}  // namespace

void run_join(Queue& queue, int tokens, const JoinParams& params) {
  const bool plain = params.norm && !params.branches[0].norm && params.branches[1].rows == nullptr;
  const dim3 grid(tokens * ceil_div(params.residual.width, kBlockColumns));
  launch(queue, "output norm", plain ? join : join_branches, {grid, kThreads}, params);
}

void run_reweigh(Queue& queue, int tokens, const Residual& residual) {
  launch(queue, "norm", reweigh, by_octets(tokens, residual.width), residual);
}

void run_activation(Queue& queue, int tokens, const ActivationParams& params) {
  launch(queue, "side activation", activation, by_octets(tokens, params.gate_stride), params);
}

void run_side_inputs(Queue& queue, int tokens, const SideInputParams& params) {
  launch(queue, "prepare", side_inputs,
         {dim3(tokens, ceil_div(32 * params.count, kThreads)), kThreads}, params);
}

void run_cap(Queue& queue, int outputs, const CapParams& params) {
  launch(queue, "logit cap", cap, by_octets(outputs, params.row_stride), params);
}

}  // namespace treadle::cuda
