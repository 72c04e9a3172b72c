#include "backend/cuda/step/workspace.h"

#include <algorithm>
#include <functional>

#include "backend/cuda/step/step_plan.h"
#include "exec/layout.h"

namespace treadle::cuda {
namespace {

/// Collects the size that each array needs, then lays them all out.
class Carver {
 public:
  /// An array asked for more than once gets the largest size.
  template <class T>
  void need(T*& array, int64_t count) {
    const int64_t bytes = round_up<int64_t>(count * sizeof(T), 1024);
    const auto found = std::ranges::find(needs_, &array, &Need::array);
    if (found != needs_.end()) {
      found->bytes = std::max(found->bytes, bytes);
    } else {
      needs_.push_back({static_cast<const void*>(&array), bytes,
                        [&array](void* at) { array = static_cast<T*>(at); }});
    }
  }

  int64_t bytes() const {
    int64_t total = 0;
    for (const Need& need : needs_) total += need.bytes;
    return total;
  }

  DeviceArray<std::byte> allocate() const {
    auto memory = make_device_array<std::byte>(bytes());
    for (std::byte* at = memory.get(); const Need& need : needs_) {
      need.set(at);
      at += need.bytes;
    }
    return memory;
  }

 private:
  struct Need {
    const void* array;
    int64_t bytes;
    std::function<void(void*)> set;
  };
  std::vector<Need> needs_;
};

/// What each kind of block needs for `count` tokens.
struct BlockNeeds {
  Workspace& work;
  Carver& carver;
  int64_t count;
  int64_t width;

  void last_product(const PackedLinear& linear, bool keeps_outputs) const {
    carver.need(work.inner, count * linear.weights.columns());
    if (keeps_outputs) carver.need(work.outputs, count * width);
  }

  void operator()(const AttentionOp& op) const {
    if (!op.is_plain()) carver.need(work.head_rows, count * op.query_key_value.weights.rows());
    carver.need(work.queries, count * op.output.weights.columns());
    carver.need(work.partials, AttentionPlanner::kPartialBytes / sizeof(float));
    last_product(op.output, bool(op.join.norm));
  }

  void operator()(const DeltaNetOp& op) const {
    carver.need(work.delta_rows, count * op.input.weights.rows());
    if (op.gates) carver.need(work.delta_gates, count * op.gates->weights.rows());
    carver.need(work.delta_tiles, count * op.weights.heads() * kDeltaSize);
    carver.need(work.delta_terms, count / kDeltaChunk * op.weights.value_heads);
    last_product(op.output, false);
  }

  void operator()(const MlpOp& op) const { last_product(op.down, bool(op.join.norm)); }

  void operator()(const ExpertsOp& op) const {
    const ExpertLoad load{static_cast<int>(count), op.experts, op.active};
    // A narrow step can take more columns than a wide one that is only a little larger.
    const int64_t columns =
        std::max(expert_columns(load), expert_columns({kNarrowTokens, load.experts, load.active}));
    Routing& routing = work.routing;
    carver.need(routing.logits, count * kRouterParts * op.logit_count);
    carver.need(routing.factors, count);
    carver.need(routing.choices, count * load.active);
    carver.need(routing.counts, load.experts);
    carver.need(routing.tiles, std::max(most_expert_tiles(load, 16), kTilesReadAtOnce));
    carver.need(routing.tile_count, 1);
    carver.need(work.sorted, columns * width);
    carver.need(work.sorted_factors, columns);
    carver.need(work.inner, columns * op.down.weights.columns());
    if (op.router_norm || (op.shared && op.shared->norm))
      carver.need(work.reweighted, count * width);
    if (op.has_branches() || op.join.norm) carver.need(work.routed, count * width);
    if (op.shared) last_product(op.shared->down, true);
  }

  void operator()(const SideOp& op) const {
    carver.need(work.head_rows, count * op.gate.weights.rows());
    last_product(op.down, bool(op.join.norm));
  }
};

void collect_needs(Carver& carver, TokenArrays& arrays, const Program& program, int64_t count) {
  const int64_t width = program.padded_width();
  carver.need(arrays.positions, count);
  arrays.turns.resize(program.groups.size());
  for (size_t group = 0; group < program.groups.size(); ++group) {
    carver.need(arrays.turns[group], count * program.groups[group].shape.head_size / 2);
  }
  carver.need(arrays.residual, count * width);
  carver.need(arrays.squares, count * width / kTileRows);
  carver.need(arrays.weighted, count * width);
  carver.need(arrays.side_inputs, count * program.side_stride());
}

Carver collect_needs(Workspace& work, const Program& program, const ExecutorOptions& options) {
  const int64_t count = std::max(padded_tokens(options.max_step_tokens), kNarrowTokens);
  const int64_t outputs = padded_tokens(max_step_outputs(options));
  const int64_t width = program.padded_width();
  Carver carver;
  carver.need(work.tokens, count);
  carver.need(work.token_rows, count);
  work.places.resize(program.groups.size());
  for (int*& places : work.places) carver.need(places, count);
  collect_needs(carver, work.all, program, count);
  collect_needs(carver, work.gathered, program, outputs);
  carver.need(work.factors, count);
  carver.need(work.reordered, count * program.weights.reordered_columns());
  carver.need(work.logits, outputs * program.head.rows());
  carver.need(work.routing.experts_used, 1);
  carver.need(work.bus_marks, BusTurn::kMarks);
  if (program.side_inputs) carver.need(work.reweighted, count * width);
  const BlockNeeds needs{work, carver, count, width};
  for (const Op& op : program.ops) std::visit(needs, op);
  return carver;
}

}  // namespace

Workspace::Workspace(const Program& program, const ExecutorOptions& options) {
  memory_ = collect_needs(*this, program, options).allocate();
}

int64_t Workspace::bytes(const Program& program, const ExecutorOptions& options) {
  Workspace unused;
  return collect_needs(unused, program, options).bytes();
}

}  // namespace treadle::cuda
