#include "backend/cuda/step/attention_plan.h"

#include <algorithm>

#include "exec/step.h"

namespace treadle::cuda {
namespace {

int tiles_of(const AttentionItem& item) { return item.end_tile - item.first_tile; }

}  // namespace

int64_t AttentionPlanner::bytes_per_partial() const {
  return shape_.kv_heads * partial_floats(shape_.head_size) * sizeof(float);
}

int64_t AttentionPlanner::most_list_bytes(int tokens) const {
  const int64_t whole_items = int64_t{tokens} * ceil_div(shape_.group, kNarrowItemQueries);
  const int64_t partials = kPartialBytes / bytes_per_partial();
  return (whole_items + partials) * sizeof(AttentionItem) + partials * sizeof(MergeItem);
}

void AttentionPlanner::add_items(const QueryRun& run, int item_queries,
                                 std::vector<AttentionItem>& items) const {
  const int queries = run.count * shape_.group;
  for (int first = 0; first < queries; first += item_queries) {
    const int count = std::min(item_queries, queries - first);
    const int first_position = run.least_start + first / shape_.group;
    const int last_position = run.most_start + (first + count - 1) / shape_.group;
    const int first_key = shape_.window == 0 ? 0 : std::max(0, first_position - shape_.window + 1);
    items.push_back({.first_token = run.first_token,
                     .first_query = first,
                     .queries = count,
                     .table = run.table,
                     .first_tile = first_key / kKeyTile,
                     .end_tile = last_position / kKeyTile + 1});
  }
}

int AttentionPlanner::first_part_end(const AttentionItem& item, int limit) const {
  int end = partition_after(item.first_tile);
  while (end < item.end_tile && partition_after(end) - item.first_tile <= limit) {
    end = partition_after(end);
  }
  return end;
}

int AttentionPlanner::count_parts(const AttentionItem& item, int limit) const {
  if (tiles_of(item) <= limit) return 1;
  int parts = 1;
  for (int tile = first_part_end(item, limit); tile < item.end_tile; tile = partition_after(tile)) {
    ++parts;
  }
  return parts;
}

void AttentionPlanner::split(std::vector<AttentionItem>& items, int resident_blocks,
                             int least_tiles) {
  if (!is_partitioned(shape_.window)) return;
  int64_t tiles = 0;
  for (const AttentionItem& item : items) tiles += tiles_of(item) * shape_.kv_heads;
  int limit = std::max<int64_t>(tiles / resident_blocks, least_tiles);
  // Enough blocks of about one length keep the card busy as they are.
  const int64_t blocks = std::ssize(items) * shape_.kv_heads;
  const auto is_usual = [&](const AttentionItem& item) {
    return 4 * tiles_of(item) * blocks <= 5 * tiles;
  };
  if (blocks >= 2 * device_.multiprocessors && std::ranges::all_of(items, is_usual)) return;
  const auto fits = [&] {
    int64_t partials = partials_;
    for (const AttentionItem& item : items) {
      if (const int parts = count_parts(item, limit); parts > 1) partials += parts * item.queries;
    }
    return partials * bytes_per_partial() <= kPartialBytes;
  };
  while (!fits()) limit *= 2;

  for (size_t index = 0, whole = items.size(); index < whole; ++index) {
    const AttentionItem item = items[index];
    const int parts = count_parts(item, limit);
    if (parts == 1) continue;
    for (int query = 0; query < item.queries; query += kMergeQueries) {
      merges_.push_back({.first_token = item.first_token,
                         .first_query = item.first_query + query,
                         .queries = std::min(kMergeQueries, item.queries - query),
                         .partial = static_cast<int>(partials_) + query,
                         .parts = parts,
                         .part_stride = item.queries});
    }
    AttentionItem part = item;
    part.end_tile = first_part_end(item, limit);
    for (int i = 0; i < parts; ++i, partials_ += item.queries) {
      part.partial = partials_;
      (i == 0 ? items[index] : items.emplace_back()) = part;
      part.first_tile = part.end_tile;
      part.end_tile = std::min(partition_after(part.first_tile), item.end_tile);
    }
  }
  // Blocks start in order, so the short ones fill the gaps at the end.
  std::ranges::stable_sort(items, std::greater(), tiles_of);
}

AttentionGrid AttentionPlanner::plan(std::span<const QueryRun> runs, const std::vector<int>& tables,
                                     StepBlock& block, int first_array) {
  narrow_.clear();
  wide_.clear();
  merges_.clear();
  partials_ = 0;
  for (const QueryRun& run : runs) {
    if (run.count <= 1 + kMaxDrafts) {
      add_items(run, kNarrowItemQueries, narrow_);
    } else {
      add_items(run, wide_item_queries(shape_.head_size, device_.hopper), wide_);
    }
  }
  // About five narrow blocks share a multiprocessor.
  split(narrow_, 5 * device_.multiprocessors, partition_after(0));
  split(wide_, device_.multiprocessors, 32);

  block.put(first_array, tables);
  block.put(first_array + 1, narrow_);
  block.put(first_array + 2, wide_);
  block.put(first_array + 3, merges_);
  return {static_cast<int>(narrow_.size()), static_cast<int>(wide_.size()),
          static_cast<int>(merges_.size())};
}

void AttentionPlanner::bind(AttentionParams& params, const std::byte* block, int first_array) {
  params.tables = {block, first_array};
  params.narrow_items = {block, first_array + 1};
  params.wide_items = {block, first_array + 2};
  params.merge_items = {block, first_array + 3};
}

}  // namespace treadle::cuda
