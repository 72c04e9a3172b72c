#include "backend/cuda/memory_plan.h"

#include <algorithm>

#include "backend/cuda/backend.h"
#include "backend/cuda/output/output_stage.h"
#include "backend/cuda/step/kv_cache.h"
#include "backend/cuda/step/workspace.h"
#include "exec/layout.h"

namespace treadle::cuda {
namespace {

constexpr int kDefaultSequences = 1024;
constexpr int kDefaultStepTokens = 8192;
/// For graphs, kernels loaded late, and the small arrays.
constexpr int64_t kSpareBytes = 512 << 20;
/// The driver rounds large allocations up to 2 MiB, and most blocks have two.
constexpr int64_t kWasteInBlock = 4 << 20;

double gigabytes(int64_t bytes) { return static_cast<double>(bytes) * 1e-9; }

}  // namespace

MemoryPlan::MemoryPlan(const ModelSpec& spec, const ExecutorOptions& wanted)
    : options(with_defaults(wanted, spec, kDefaultSequences, kDefaultStepTokens)) {
  const Program program = lower(spec, Weights(/*counts_only=*/true));
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  check(cudaMemGetInfo(&free_bytes, &total_bytes));
  const int64_t usable = static_cast<int64_t>(free_bytes) - kSpareBytes;
  const int64_t allowed = options.gpu_memory_utilization * total_bytes;
  const int64_t weights = program.weights.bytes() + std::ssize(program.ops) * kWasteInBlock;
  if (weights > usable) {
    fail("the model's weights need {:.1f} GB, but the GPU has {:.1f} GB free", gigabytes(weights),
         gigabytes(free_bytes));
  }

  const auto plan = [&](int64_t taken) {
    if (options.kv_cache_bytes > std::max<int64_t>(usable - taken, 0)) {
      fail("a KV cache of {:.1f} GB does not fit: the GPU has {:.1f} GB left after the model",
           gigabytes(options.kv_cache_bytes), gigabytes(std::max<int64_t>(usable - taken, 0)));
    }
    return plan_layout(spec, options,
                       {.page_size = kPageSize,
                        .free_bytes = std::min(usable, allowed) - taken,
                        .state_bytes = program.delta_states * int64_t{sizeof(DeltaState)},
                        .state_chunk = kDeltaChunk});
  };
  const int64_t fixed = weights + Workspace::bytes(program, options) +
                        KvCache::scratch_bytes(program.groups, options);
  // The output stage grows with the slots, of which the second plan has no more than the first.
  layout = plan(fixed + OutputStage::device_bytes(options, plan(fixed)));
}

Layout plan_executor(const ModelSpec& spec, const ExecutorOptions& options) {
  return MemoryPlan(spec, options).layout;
}

}  // namespace treadle::cuda
