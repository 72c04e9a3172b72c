#include <algorithm>
#include <bit>

#include "backend/cuda/backend.h"
#include "backend/cuda/step/attention_plan.h"

namespace treadle::cuda {
namespace {

struct StreamFree {
  cudaStream_t stream;
  void operator()(std::byte* memory) const { cudaFreeAsync(memory, stream); }
};

using StreamMemory = std::unique_ptr<std::byte[], StreamFree>;

/// Memory that `first_user` may use at once, and that is freed after the work on `last_user`.
StreamMemory allocate(size_t bytes, cudaStream_t first_user, cudaStream_t last_user) {
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, std::max<size_t>(bytes, 1), first_user));
  return {static_cast<std::byte*>(memory), {last_user}};
}

/// Copies on a stream of its own, while the work already queued for `user` runs.
StreamMemory upload(std::span<const std::byte> bytes, cudaStream_t user) {
  const Stream side = make_stream();
  const Event copied = make_event();
  StreamMemory memory = allocate(bytes.size(), side.get(), user);
  // A copy from pageable memory has read its source by the time it returns.
  check(cudaMemcpyAsync(memory.get(), bytes.data(), bytes.size(), cudaMemcpyHostToDevice,
                        side.get()));
  check(cudaEventRecord(copied.get(), side.get()));
  check(cudaStreamWaitEvent(user, copied.get()));
  return memory;
}

/// The caller's pages are any multiple of 16 positions, and are read as pieces of 2^this.
int page_shift(const PagedAttention& attention) {
  return std::countr_zero(static_cast<unsigned>(attention.page_size | kKeyTile));
}

KvView view_of(const PagedAttention& attention) {
  const auto* keys = reinterpret_cast<const std::byte*>(attention.keys);
  const int head_stride = attention.head_size * sizeof(Bf16);
  const int position_stride = attention.kv_heads * head_stride;
  return {.keys = const_cast<std::byte*>(keys),
          .value_offset = reinterpret_cast<const std::byte*>(attention.values) - keys,
          .page_stride = position_stride << page_shift(attention),
          .head_stride = head_stride,
          .position_stride = position_stride,
          .page_shift = page_shift(attention)};
}

}  // namespace

void paged_attention(const PagedAttention& attention, void* stream) {
  const int shift = page_shift(attention);
  const int pieces = attention.page_size >> shift;
  std::vector<int> positions;
  std::vector<int> tables;
  std::vector<QueryRun> runs;
  for (const AttentionRow& row : attention.rows) {
    runs.push_back({static_cast<int>(positions.size()), row.count, row.start, row.start,
                    static_cast<int>(tables.size())});
    for (int i = 0; i < row.count; ++i) positions.push_back(row.start + i);
    for (int piece = 0; piece << shift < row.start + row.count; ++piece) {
      tables.push_back(index_of(row.pages[piece / pieces]) * pieces + piece % pieces);
    }
  }

  const AttentionShape shape{attention.kv_heads, attention.heads / attention.kv_heads,
                             attention.head_size, attention.window};
  AttentionPlanner planner(shape, device_traits());
  StepBlock block;
  block.reset(AttentionPlanner::kArrays + 1);
  const AttentionGrid grid = planner.plan(runs, tables, block, 0);
  const size_t positions_offset = block.bytes().size();
  block.put(AttentionPlanner::kArrays, positions);

  Queue queue{static_cast<cudaStream_t>(stream)};
  const StreamMemory memory = upload(block.bytes(), queue.stream);
  const StreamMemory partials = allocate(planner.partial_bytes(), queue.stream, queue.stream);

  AttentionParams params{
      .shape = shape,
      .scale = attention.scale,
      .sinks = attention.sinks,
      .queries = attention.queries,
      .positions = reinterpret_cast<const int*>(&memory[positions_offset]),
      .cache = view_of(attention),
      .output = Panel::row_major(attention.output, attention.heads * attention.head_size),
      .partials = reinterpret_cast<float*>(partials.get())};
  AttentionPlanner::bind(params, memory.get(), 0);
  run_attention(queue, grid, params);
}

}  // namespace treadle::cuda
