#include "backend/cuda/kernels/attention.h"

#include "backend/cuda/kernels/attention_item.cuh"

namespace treadle::cuda {
namespace {

/// A block for each slab of each KV head, a warp for each query, and a lane for each two
/// dimensions.
__global__ __maxnreg__(80) void merge(const __grid_constant__ Stamped<AttentionParams> p) {
  constexpr int kBatch = 24;
  start_next_kernel();
  const int index = blockIdx.x / p.shape.kv_heads;
  const int kv_head = blockIdx.x % p.shape.kv_heads;
  const int dimension = blockIdx.y * kSlabColumns + 2 * lane_id();
  if (index >= p.merge_items.size()) return;
  const MergeItem item = p.merge_items.data()[index];
  const int query = threadIdx.x / 32;
  if (query >= item.queries) return;
  const QueryPlace place(p.shape, item.first_token, kv_head, item.first_query + query);
  const float sink = load_sink(p.sinks, place.head);
  const float* result = partial_result(p, item.partial + query, kv_head);
  const int stride = partial_result(p, item.part_stride, 0) - p.partials;
  begin_work(p.stamp);

  Normalizer total;
  float2 values{};
  for (int left = item.parts; left > 0; left -= kBatch, result += kBatch * stride) {
    // Each lane reads one part's normalizer. Folding in an empty one changes nothing.
    float2 own{kNoScore, 0};
    if (lane_id() < min(left, kBatch)) {
      own =
          __ldcg(reinterpret_cast<const float2*>(result + lane_id() * stride + p.shape.head_size));
    }
    float2 parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i % 4 == 0 && i >= left) break;
      const float* part = result + min(i, left - 1) * stride;
      parts[i] = __ldcg(reinterpret_cast<const float2*>(part + dimension));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i % 4 == 0 && i >= left) break;
      const Fold fold(total, {__shfl_sync(kAllLanes, own.x, i), __shfl_sync(kAllLanes, own.y, i)});
      total = fold.joined();
      values = {fold(values.x, parts[i].x), fold(values.y, parts[i].y)};
    }
  }
  if (p.gates != nullptr) apply_gates(values.x, values.y, place.gates(p) + dimension);
  const float factor = output_factor(total, sink);
  *reinterpret_cast<uint32_t*>(
      p.output.at(place.token, place.head * p.shape.head_size + dimension)) =
      pack_bf16(values.x * factor, values.y * factor);
}

}  // namespace

void run_attention(Queue& queue, const AttentionGrid& grid, const AttentionParams& params) {
  if (grid.wide > 0) {
    const bool wgmma = device_traits().hopper && params.shape.head_size <= 256;
    (wgmma ? run_wgmma_attention : run_wide_attention)(queue, grid.wide, params);
  }
  if (grid.narrow > 0) run_narrow_attention(queue, grid.narrow, params);
  if (grid.merge > 0) {
    const dim3 blocks(grid.merge * params.shape.kv_heads, params.shape.head_size / kSlabColumns);
    launch(queue, "attention merge", merge, {blocks, 32 * kMergeQueries}, params);
  }
}

}  // namespace treadle::cuda
