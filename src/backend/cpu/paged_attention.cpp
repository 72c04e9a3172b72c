#include <algorithm>
#include <vector>

#include "backend/cpu/backend.h"
#include "backend/cpu/kernels/attention.h"

namespace treadle::cpu {

void paged_attention(const PagedAttention& attention) {
  // Each calling thread keeps its own workers, so that calls need no lock.
  thread_local ThreadPool pool;
  thread_local AttentionWorkspace workspace;

  std::vector<KvRow> rows;
  int first_token = 0;
  for (const auto& [start, count, pages] : attention.rows) {
    rows.push_back({.start = start, .count = count, .first_token = first_token, .pages = pages});
    first_token += count;
  }

  const auto bytes = [](const Bf16* array) {
    return reinterpret_cast<std::byte*>(const_cast<Bf16*>(array));
  };
  const size_t head_bytes = attention.head_size * sizeof(Bf16);
  const KvStore store{.keys = bytes(attention.keys),
                      .values = bytes(attention.values),
                      .page_size = attention.page_size,
                      .page_stride = head_bytes * attention.kv_heads * attention.page_size,
                      .position_stride = head_bytes * attention.kv_heads,
                      .head_stride = head_bytes};

  const size_t width = static_cast<size_t>(attention.heads) * attention.head_size;
  const std::vector<float> queries(attention.queries, attention.queries + attention.tokens * width);
  std::vector<float> output(queries.size());
  attend({.rows = rows,
          .queries = queries.data(),
          .query_stride = width,
          .output = output.data(),
          .earlier = store,
          .own = store,
          .heads = attention.heads,
          .kv_heads = attention.kv_heads,
          .head_size = attention.head_size,
          .scale = attention.scale,
          .window = attention.window,
          .sinks = attention.sinks},
         workspace, pool);
  std::ranges::transform(output, attention.output, Bf16::from);
}

}  // namespace treadle::cpu
