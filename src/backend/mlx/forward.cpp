#include "backend/mlx/forward.h"

#include <mlx/transforms.h>

#include <algorithm>
#include <set>

namespace treadle::mlx {
namespace {

constexpr size_t kStagesAhead = 12;

mx::array to_array(std::span<const int> values) {
  return mx::array(values.begin(), {static_cast<int>(values.size())});
}

/// Drops the tokens that give no output. Returns whether any are left.
bool keep_outputs(Pass& pass) {
  std::vector<int> kept;
  int end = 0;
  for (size_t i = 0; i < pass.rows.size(); ++i) {
    end += pass.rows[i].count;
    pass.counts[i] = pass.rows[i].output_count();
    for (int token = end - pass.counts[i]; token < end; ++token) kept.push_back(token);
  }
  if (kept.empty() || std::ssize(kept) == end) return !kept.empty();
  const auto keep = [indices = to_array(kept)](mx::array& x) { x = mx::take(x, indices, 0); };
  keep(pass.positions);
  keep(pass.stream);
  if (pass.normed) keep(*pass.normed);
  if (pass.side_inputs) keep(*pass.side_inputs);
  return true;
}

/// All that outlives the building of a graph. MLX can reuse the memory of any other array.
struct Graph {
  std::optional<mx::array> logits;
  std::vector<Pass::Routing> routings;
  int64_t bytes_read = 0;
};

Graph build(const LoweredModel& model, KvCache& cache, std::span<const Row> rows,
            const TokenId* tokens) {
  std::vector<int> counts, positions;
  for (const Row& row : rows) {
    counts.push_back(row.count);
    for (int i = 0; i < row.count; ++i) positions.push_back(row.start + i);
  }
  const mx::array ids = to_array({tokens, positions.size()});
  Pass pass{cache, rows, counts, to_array(positions), model.embedding.look_up(ids)};
  if (model.embedding_scale != 1) pass.stream = pass.stream * model.embedding_scale;
  if (model.side_inputs) model.side_inputs(pass, ids);

  for (size_t i = 0; i < model.for_every_token.size(); ++i) {
    // The device starts on the first layers while the host builds the rest.
    if (i == kStagesAhead) mx::async_eval(pass.stream);
    model.for_every_token[i](pass);
  }
  if (!keep_outputs(pass)) return {std::nullopt, pass.routings, pass.bytes_read};
  for (const Stage& stage : model.for_outputs) stage(pass);
  return {mx::contiguous(pass.stream), pass.routings, pass.bytes_read};
}

void evaluate(const Graph& graph, std::vector<mx::array> cache_writes) {
  std::vector<mx::array> wanted = std::move(cache_writes);
  if (graph.logits) wanted.push_back(*graph.logits);
  for (const Pass::Routing& routing : graph.routings) wanted.push_back(routing.experts);
  mx::eval(std::move(wanted));
  // Finished work holds its inputs a little longer, and the next write of one would copy it.
  mx::synchronize();
}

void count(const Graph& graph, ExecutorCounters& counters) {
  counters.bytes_read += graph.bytes_read;
  for (const auto& [experts, expert_bytes] : graph.routings) {
    const std::set distinct(experts.data<uint32_t>(), experts.data<uint32_t>() + experts.size());
    ++counters.expert_blocks;
    counters.distinct_experts += std::ssize(distinct);
    counters.bytes_read += std::ssize(distinct) * expert_bytes;
  }
}

}  // namespace

ExecutorCounters forward(const LoweredModel& model, KvCache& cache, const Step& step,
                         const OutputInputs& out) {
  for (const RingCopy& copy : step.ring_copies) cache.copy_rings(copy);
  ExecutorCounters counters;
  const TokenId* tokens = step.tokens.data();
  float* logits = out.logits;
  // One graph takes all the rows, unless their copies of shared pages are too large together.
  for (std::span<const Row> left = step.rows; !left.empty();) {
    const std::span rows = left.first(cache.prepare(left));
    const Graph graph = build(model, cache, rows, tokens);
    evaluate(graph, cache.take_changed());
    count(graph, counters);
    for (int i = 0; graph.logits && i < graph.logits->shape(0); ++i, logits += out.logits_stride) {
      const size_t vocabulary = graph.logits->shape(1);
      std::copy_n(graph.logits->data<float>() + i * vocabulary, vocabulary, logits);
    }
    for (const Row& row : rows) tokens += row.count;
    left = left.subspan(rows.size());
  }
  return counters;
}

}  // namespace treadle::mlx
