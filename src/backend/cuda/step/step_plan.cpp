#include "backend/cuda/step/step_plan.h"

#include <algorithm>
#include <bit>

namespace treadle::cuda {
namespace {

constexpr int kMostRepeatedTokens = 256;

/// Rounds up to 1, 2, 3, 4, 6, 8, 12 and so on.
int bucket(int count) {
  if (count <= 2) return count;
  const int power = std::bit_ceil(static_cast<unsigned>(count));
  return count <= power / 4 * 3 ? power / 4 * 3 : power;
}

}  // namespace

int padded_tokens(int tokens) {
  if (tokens <= kNarrowTokens)
    return tokens == 0 ? 0 : std::bit_ceil(static_cast<unsigned>(tokens));
  return round_up(tokens, tokens <= 64 || tokens > kMostRepeatedTokens ? 8 : 16);
}

StepPlanner::StepPlanner(const Program& program, const KvCache& cache)
    : groups_(program.groups), recurrent_(program.delta_states > 0), cache_(cache) {
  for (const LayerGroup& group : groups_) attention_.emplace_back(group.shape, device_traits());
}

int64_t StepPlanner::most_bytes(const Layout& layout) const {
  const int64_t rows = layout.max_sequences;
  const int64_t tokens = layout.max_step_tokens;
  int64_t bytes = array(groups_.size(), kRowPages) * (sizeof(Extent) + StepBlock::kAlignment) +
                  rows * (sizeof(StepRow) + sizeof(DeltaRun) + sizeof(int)) +
                  2 * tokens * sizeof(int) + tokens / kDeltaChunk * sizeof(DeltaChunk);
  for (const AttentionPlanner& attention : attention_) {
    // A row that continues may seem to reach a page past the context. The tail has lists of its
    // own.
    bytes += 2 * rows * (sizeof(RowPages) + (layout.max_model_len / kPageSize + 2) * sizeof(int)) +
             (rows + tokens / kPageSize) * 2 * sizeof(RingRun) +
             2 * attention.most_list_bytes(tokens);
  }
  return bytes;
}

const StepShape& StepPlanner::plan(const Step& step) {
  rows_.clear();
  output_tokens_.clear();
  int tokens = 0;
  int longest = 0;
  for (const Row& row : step.rows) {
    rows_.push_back({index_of(row.slot), tokens, row.count, row.continues ? -1 : row.start});
    tokens += row.count;
    longest = std::max(longest, row.count);
    for (int i = row.output_count(); i > 0; --i) output_tokens_.push_back(tokens - i);
  }
  block_.reset(array(groups_.size(), kRowPages));
  block_.put(kRows, rows_);
  block_.put(kTokens, step.tokens);
  block_.put(kOutputTokens, output_tokens_);

  shape_.tokens = padded_tokens(tokens);
  shape_.outputs = padded_tokens(output_tokens_.size());
  shape_.gathers = std::ssize(output_tokens_) != tokens;
  shape_.repeats = !shape_.gathers && longest <= 1 + kMaxDrafts && tokens <= kMostRepeatedTokens;
  shape_.rows = shape_.repeats ? shape_.tokens : std::ssize(rows_);
  shape_.groups.clear();
  cache_bytes_[0] = cache_bytes_[1] = 0;
  for (int group = 0; group < std::ssize(groups_); ++group) {
    shape_.groups.push_back(plan_group(group, step));
  }
  if (recurrent_) shape_.delta = plan_delta_rule(step);
  return shape_;
}

DeltaGrid StepPlanner::plan_delta_rule(const Step& step) {
  delta_runs_.clear();
  delta_chunks_.clear();
  first_chunks_.clear();
  for (int first_token = 0; const Row& row : step.rows) {
    const int slot = index_of(row.slot);
    const int chunks = row.chunked / kDeltaChunk;
    if (chunks > 0) first_chunks_.push_back(delta_chunks_.size());
    for (int i = 0; i < chunks; ++i) {
      delta_chunks_.push_back({slot, first_token + i * kDeltaChunk, i, chunks,
                               row.snapshot_after / kDeltaChunk, index_of(row.snapshot)});
    }
    if (row.count > row.chunked) {
      delta_runs_.push_back({slot, first_token + row.chunked, row.count - row.chunked, row.drafts});
    }
    first_token += row.count;
  }
  block_.put(kDeltaRuns, delta_runs_);
  block_.put(kDeltaChunks, delta_chunks_);
  block_.put(kFirstChunks, first_chunks_);
  return {shape_.repeats ? bucket(delta_runs()) : delta_runs(),
          static_cast<int>(delta_chunks_.size()), static_cast<int>(first_chunks_.size())};
}

StepShape::Group StepPlanner::plan_group(int group, const Step& step) {
  const int window = groups_[group].shape.window;
  tables_.clear();
  row_pages_.clear();
  ring_runs_.clear();
  query_runs_.clear();
  output_runs_.clear();
  scratch_pages_ = 0;
  int64_t positions = 0;
  for (int first_token = 0, first_output = 0; const Row& row : step.rows) {
    const int least_start = row.continues ? std::max(0, row.start - 2 * kMaxDrafts) : row.start;
    const int table = window == 0 ? add_page_table(row) : add_ring_table(group, row, least_start);
    row_pages_.push_back({table, window == 0 ? row.write_from : 0});
    query_runs_.push_back({first_token, row.count, least_start, row.start, table});
    if (const int outputs = row.output_count(); outputs > 0) {
      const int skipped = row.count - outputs;
      output_runs_.push_back(
          {first_output, outputs, least_start + skipped, row.start + skipped, table});
      first_output += outputs;
    }
    first_token += row.count;
    positions += (window == 0 ? row.start : std::min(row.start, window - 1)) + row.count;
  }
  cache_bytes_[window != 0] += positions * groups_[group].readers * cache_.position_bytes(group);

  block_.put(array(group, kRowPages), row_pages_);
  block_.put(array(group, kRingRuns), ring_runs_);
  AttentionGrid grid =
      attention_[group].plan(query_runs_, tables_, block_, array(group, kAttentionArrays));
  if (shape_.repeats) grid = {bucket(grid.narrow), 0, bucket(grid.merge)};
  AttentionGrid tail_grid;
  if (shape_.gathers && groups_[group].tail_readers > 0) {
    tail_grid =
        attention_[group].plan(output_runs_, tables_, block_, array(group, kTailAttentionArrays));
  }
  return {grid, tail_grid, static_cast<int>(ring_runs_.size())};
}

int StepPlanner::add_page_table(const Row& row) {
  const int table = tables_.size();
  const auto pages = row.pages.first(ceil_div(row.start + row.count, kPageSize));
  tables_.resize(table + pages.size());
  std::ranges::transform(pages, tables_.begin() + table, index_of<PageId>);
  return table;
}

int StepPlanner::add_ring_table(int group, const Row& row, int least_start) {
  const int window = groups_[group].shape.window;
  const int ring = cache_.ring_positions(group);
  const int end = row.start + row.count;
  const int first_page = std::max(0, least_start - window + 1) / kPageSize;
  const int table = std::ssize(tables_) - first_page;
  // A chunk that would overwrite keys that it needs finishes the page it starts in, and no more.
  const int first_scratch =
      row.count + window - 1 <= ring ? INT_MAX : ceil_div(row.start, kPageSize);
  for (int page = first_page; page * kPageSize < end; ++page) {
    const int ring_page = cache_.ring_page(group, row.slot, page);
    tables_.push_back(page < first_scratch ? ring_page : ~scratch_pages_++);
    const int first = std::max(0, end - ring - page * kPageSize);
    if (page >= first_scratch && first < kPageSize) {
      const int count = std::min(kPageSize, end - page * kPageSize) - first;
      ring_runs_.push_back({tables_.back(), ring_page, first, count});
    }
  }
  return table;
}

}  // namespace treadle::cuda
