#include "backend/cuda/lower/program.h"

#include <algorithm>
#include <bit>

#include "backend/cuda/kernels/routes.h"
#include "backend/cuda/lower/idle_work.h"
#include "backend/cuda/lower/packing.h"

namespace treadle::cuda {
namespace {

/// Rows of a gated matrix come in pairs, and their outputs must fill whole slabs.
constexpr int kGatedRowMultiple = 2 * kSlabColumns;

Activation lower(const GatedActivation& activation) {
  return {activation.alpha, activation.clamp, activation.up_offset, activation.cubic};
}

/// The router's kernel reads only BF16.
Linear unquantized(const Linear& linear) { return {as_floats(linear.weight), linear.bias}; }

/// [channels, kDeltaTaps]. A shorter convolution gets zeros for its earliest taps.
std::vector<float> padded_taps(const DeltaNetBlock& block) {
  const std::vector<float> stored = block.convolution.to_floats();
  std::vector<float> taps(size_t(block.channels()) * kDeltaTaps);
  for (size_t channel = 0; channel < size_t(block.channels()); ++channel) {
    std::copy_n(&stored[channel * block.taps], block.taps,
                &taps[(channel + 1) * kDeltaTaps - block.taps]);
  }
  return taps;
}

/// Whether a shared expert can be one more of the stack, with no matrix taking more memory for it.
bool shared_fits_stack(const ExpertsBlock& block, const SharedExpert& shared) {
  const auto packs_like = [](const Linear& part, const Linear& stack) {
    const auto bytes = [](const std::vector<Matrix>& parts) {
      return choose_packing(parts).unit_bytes();
    };
    const int together = bytes({stack.weight, part.weight});
    return together == bytes({stack.weight}) && together == bytes({part.weight});
  };
  return !shared.norm && !shared.output_norm && !block.routed_norm &&
         block.down.weight.count < kMaxExperts && block.active < kMaxActiveExperts &&
         shared.down.weight.columns == block.down.weight.columns &&
         packs_like(shared.gate, block.gate_up) && packs_like(shared.up, block.gate_up) &&
         packs_like(shared.down, block.down);
}

class Lowering {
 public:
  explicit Lowering(Program& program) : program_(program), weights_(program.weights) {}

  DeviceNorm norm(const std::optional<RmsNorm>& norm, RowMap map = {}) {
    return norm ? DeviceNorm{weights_.add_vector(norm->weight, map), norm->epsilon} : DeviceNorm{};
  }

  DeviceNorm input_norm(const auto& block) { return norm(block.norm); }
  DeviceNorm input_norm(const SideBlock&) { return {program_.ones}; }

  Op operator()(const AttentionBlock& block) {
    const int size = block.head_size;
    if (size < 64 || size > 512 || !std::has_single_bit(static_cast<unsigned>(size))) {
      fail("the CUDA back end takes heads of size 64, 128, 256 or 512, found {}", size);
    }
    AttentionOp op{.query_key_value = head_projections(block),
                   .output = weights_.add(block.output),
                   .value_norm = norm(block.value_norm),
                   .sinks = block.sinks ? weights_.add_vector(*block.sinks) : nullptr,
                   .scale = block.scale,
                   .group = group_of(block),
                   .borrows = block.borrows_state,
                   .join = join(block.join)};
    if (block.qk_norm) {
      op.query_norm = norm(block.qk_norm->query, {.head_size = size});
      if (!op.borrows) op.key_norm = norm(block.qk_norm->key, {.head_size = size});
    }
    if (block.output_gate)
      op.first_gate = (block.heads + (op.borrows ? 0 : 2 * block.kv_heads)) * size;
    op.layer = op.borrows ? borrow(block) : program_.groups[op.group].layers++;
    ++program_.groups[op.group].readers;
    last_readers_.resize(std::max<size_t>(last_readers_.size(), block.state + 1));
    last_readers_[block.state] = program_.ops.size();
    if (!op.borrows) {
      program_.tail = program_.ops.size() + 1;
      if (block.window != 0) state_in_scratch_ = block.state;
    }
    return op;
  }

  Op operator()(const DeltaNetBlock& block) {
    if (block.key_size != kDeltaSize || block.value_size != kDeltaSize || block.taps > kDeltaTaps) {
      fail(
          "the CUDA back end takes delta nets with keys and values of size {} and up to {} taps, "
          "found {}, {} and {}",
          kDeltaSize, kDeltaTaps, block.key_size, block.value_size, block.taps);
    }
    DeltaNetOp op{.output = weights_.add(block.output),
                  .weights = {.key_heads = block.key_heads,
                              .value_heads = block.value_heads,
                              .taps = reinterpret_cast<const float4*>(
                                  weights_.add_floats(padded_taps(block))),
                              .decay_rates = weights_.add_vector(block.decay_rates),
                              .decay_bias = weights_.add_vector(block.decay_bias),
                              .norm_weight = weights_.add_vector(block.head_norm.weight),
                              .norm_epsilon = block.head_norm.epsilon},
                  .first_state = program_.delta_states};
    program_.delta_states += block.value_heads;
    program_.tail = program_.ops.size() + 1;

    std::vector<LinearPart> parts{{block.query_key_value, {}},
                                  {block.output_gate, {.first = block.channels()}}};
    // Quantised checkpoints leave these two small matrices as they were.
    if (block.decay.weight.encoding == block.query_key_value.weight.encoding) {
      parts.push_back({block.decay, {.first = op.head_rows()}});
      parts.push_back({block.strength, {.first = op.head_rows() + block.value_heads}});
    } else {
      op.gates = weights_.add({{block.decay, {}}, {block.strength, {.first = block.value_heads}}});
    }
    op.input = weights_.add(parts);
    return op;
  }

  Op operator()(const MlpBlock& block) {
    return MlpOp{gate_up(block.gate, block.up), weights_.add(block.down), lower(block.activation),
                 join(block.join)};
  }

  Op operator()(const ExpertsBlock& block) {
    const int experts = block.gate_up.weight.count;
    if (experts > kMaxExperts || block.active > kMaxActiveExperts) {
      fail("the CUDA back end takes up to {} of {} experts, found {} of {}", kMaxActiveExperts,
           kMaxExperts, block.active, experts);
    }
    if (block.router_norm && block.router_norm->epsilon != block.norm.epsilon) {
      fail("the CUDA back end takes one epsilon for a router and its experts, found {} and {}",
           block.router_norm->epsilon, block.norm.epsilon);
    }
    ExpertsOp op{
        .activation = lower(block.activation),
        .experts = experts,
        .active = block.active,
        .logit_count = experts,
        .router_norm = norm(block.router_norm),
        .routed_norm = norm(block.routed_norm),
        .scales = block.expert_scales ? weights_.add_vector(*block.expert_scales) : nullptr,
        .join = join(block.join)};
    const std::optional<SharedExpert>& shared = block.shared;
    if (shared && shared_fits_stack(block, *shared)) {
      stack_with_shared(op, block, *shared);
    } else {
      op.gate_up = weights_.add({{block.gate_up, {}}}, kGatedRowMultiple);
      op.down = weights_.add(block.down);
      if (shared) {
        op.shared = {gate_up(shared->gate, shared->up), weights_.add(shared->down),
                     norm(shared->norm), norm(shared->output_norm)};
      }
    }
    const Linear router = unquantized(block.router);
    if (shared && shared->weight) {
      if (op.router_norm || op.routed_norm || shared->norm) {
        fail("the CUDA back end cannot weigh a shared expert whose block has several norms");
      }
      op.router = weights_.add({{router, {}}, {unquantized(*shared->weight), {.first = experts}}});
      ++op.logit_count;
    } else {
      op.router = weights_.add(router);
    }
    return op;
  }

  Op operator()(const SideBlock& block) {
    return SideOp{weights_.add(block.gate), weights_.add(block.down), lower(block.activation),
                  block.index, join(block.join)};
  }

  DeviceSideInputs side_inputs(const SideInputs& inputs) {
    return {weights_.add(Linear{inputs.projection}),
            {.count = inputs.count,
             .size = inputs.size,
             .norm = norm(inputs.norm),
             .table = weights_.add_table(inputs.table),
             .table_scale = inputs.table_scale}};
  }

 private:
  DeviceJoin join(const Join& join) { return {norm(join.norm), join.scale}; }

  PackedLinear gate_up(const Linear& gate, const Linear& up) {
    return weights_.add({{gate, {.first = 0, .step = 2}}, {up, {.first = 1, .step = 2}}},
                        kGatedRowMultiple);
  }

  void stack_with_shared(ExpertsOp& op, const ExpertsBlock& block, const SharedExpert& shared) {
    const int routed = op.experts++;
    const int inner = round_up(block.gate_up.weight.rows, kGatedRowMultiple);
    const int width = program_.padded_width();
    op.gate_up = weights_.add_stack({{block.gate_up, {}},
                                     {shared.gate, {.first = routed * inner, .step = 2}},
                                     {shared.up, {.first = routed * inner + 1, .step = 2}}},
                                    op.experts, inner);
    op.down = weights_.add_stack({{block.down, {}}, {shared.down, {.first = routed * width}}},
                                 op.experts, width);
    ++op.active;
    op.ends_with_shared = true;
  }

  PackedLinear head_projections(const AttentionBlock& block) {
    std::vector<LinearPart> parts;
    int rows = 0;
    const auto append = [&](const Linear& linear, int turned_size) {
      parts.push_back({linear, {.first = rows, .head_size = turned_size}});
      rows += linear.weight.rows;
    };
    append(block.query, block.head_size);
    if (!block.borrows_state) {
      append(block.key, block.head_size);
      append(block.value, 0);
    }
    if (block.output_gate) append(*block.output_gate, 0);
    return weights_.add(parts);
  }

  /// The layer whose keys and values the block reads.
  int borrow(const AttentionBlock& block) {
    if (block.window != 0 && block.state != state_in_scratch_) {
      fail(
          "the CUDA back end lends only the latest window's keys and values, not those of state {}",
          block.state);
    }
    auto& earlier = std::get<AttentionOp>(program_.ops[last_readers_[block.state]]);
    earlier.reads_last = false;
    return earlier.layer;
  }

  int group_of(const AttentionBlock& block) {
    const AttentionShape shape{block.kv_heads, block.heads / block.kv_heads, block.head_size,
                               block.window};
    std::vector<LayerGroup>& groups = program_.groups;
    const auto found = std::ranges::find_if(groups, [&](const LayerGroup& group) {
      return group.shape == shape && group.rope == block.rope;
    });
    if (found != groups.end()) return found - groups.begin();
    groups.push_back({shape, block.rope, weights_.add_floats(block.rope.frequencies)});
    return groups.size() - 1;
  }

  Program& program_;
  Weights& weights_;
  std::vector<size_t> last_readers_;  ///< The op that last read each state.
  int state_in_scratch_ = -1;         ///< All windows share their scratch pages.
};

}  // namespace

Program lower(const ModelSpec& spec, Weights weights) {
  Program program{.width = spec.width,
                  .embedding_scale = spec.embedding_scale,
                  .logit_cap = spec.logit_cap,
                  .weights = std::move(weights)};
  Lowering lowering(program);
  program.embedding = program.weights.add_table(spec.embedding);
  if (spec.side_inputs) {
    program.side_inputs = lowering.side_inputs(*spec.side_inputs);
    program.ones = program.weights.add_floats(std::vector<float>(program.padded_width(), 1));
  }
  for (const Block& block : spec.blocks) {
    program.norms.push_back(
        std::visit([&](const auto& typed) { return lowering.input_norm(typed); }, block));
    program.ops.push_back(std::visit(lowering, block));
  }
  for (const Op& op : std::span(program.ops).subspan(program.tail)) {
    if (const auto* reader = std::get_if<AttentionOp>(&op))
      ++program.groups[reader->group].tail_readers;
  }
  program.norms.push_back(lowering.norm(spec.final_norm));
  program.head = spec.tied() ? program.embedding : program.weights.add(Linear{spec.head}).weights;
  if (!program.weights.counts_only()) plan_idle_work(program);
  return program;
}

}  // namespace treadle::cuda
