#include "backend/cuda/kernels/linear.h"

#include "backend/cuda/kernels/linear_pipeline.cuh"
#include "backend/cuda/kernels/norm_factor.cuh"

namespace treadle::cuda {
namespace {

constexpr int kFactorThreads = 128;

struct FactorParams {
  NormInput norm;
  float* factors;
  int tokens;
};

__global__ __launch_bounds__(kFactorThreads, 1) void norm_factors(const Stamped<FactorParams> p) {
  start_next_kernel();
  begin_work(p.stamp);
  const int token = (blockIdx.x * kFactorThreads + threadIdx.x) / 8;
  const float factor = norm_factor(p.norm, min(token, p.tokens - 1));
  if (token < p.tokens && threadIdx.x % 8 == 0) p.factors[token] = factor;
}

constexpr int kReorderThreads = 256;

struct ReorderParams {
  Panel from;
  Panel to;
  const int* order;
  int columns;
};

/// A row of blocks for each token, and a thread for each two columns.
__global__ __launch_bounds__(kReorderThreads, 1) void reorder(const Stamped<ReorderParams> p) {
  start_next_kernel();
  const int column = 2 * (blockIdx.y * kReorderThreads + threadIdx.x);
  if (column >= p.columns) return;
  const int2 sources = __ldg(reinterpret_cast<const int2*>(p.order + column));
  begin_work(p.stamp);
  const auto input = [&](int source) -> uint32_t {
    return __ldcg(&p.from.at(blockIdx.x, source)->bits);
  };
  *reinterpret_cast<uint32_t*>(p.to.at(blockIdx.x, column)) = input(sources.x) | input(sources.y)
                                                                                     << 16;
}

template <WeightFormat kFormat>
LinearEntry entry_for(LinearKernel kernel) {
  return kernel == LinearKernel::wgmma64 || kernel == LinearKernel::wgmma256
             ? wgmma_kernel<kFormat>(kernel)
             : mma_kernel<kFormat>(kernel, device_traits().hopper);
}

}  // namespace

void run_linear(Queue& queue, const char* name, const LinearPlan& plan, LinearParams params) {
  using enum LinearKernel;
  using enum WeightFormat;
  if (const int* order = params.weights.input_order) {
    const int columns = params.weights.columns();
    const Panel reordered = Panel::of(params.reordered_input, params.tokens, columns);
    launch(queue, "input order", reorder,
           {dim3(params.tokens, ceil_div(columns, 2 * kReorderThreads)), kReorderThreads},
           ReorderParams{params.input, reordered, order, columns});
    params.input = reordered;
  }
  if (params.norm.squares != nullptr && plan.kernel != mma8 && plan.kernel != mma16) {
    launch(queue, "norm", norm_factors,
           {dim3(ceil_div(params.tokens * 8, kFactorThreads)), kFactorThreads},
           FactorParams{params.norm, params.factors, params.tokens});
    params.norm = {};
  }
  // Otherwise one more warp works the factors out, which spares a small step that kernel.
  const bool has_norm_warp = params.norm.squares != nullptr;
  if (has_norm_warp) params.factors = nullptr;
  const WeightFormat format = params.weights.format;
  const LinearEntry kernel = format == bf16    ? entry_for<bf16>(plan.kernel)
                             : format == mxfp4 ? entry_for<mxfp4>(plan.kernel)
                                               : entry_for<affine>(plan.kernel);
  // Registers move only between whole warpgroups.
  const int warps = plan.warps + (plan.kernel == wgmma256 ? 4 : plan.copiers) + has_norm_warp;
  launch(queue, name, kernel, {dim3(plan.blocks), 32 * warps, plan.shared_bytes, plan.cluster},
         PlannedLinear{params, plan});
}

}  // namespace treadle::cuda
