#include "backend/cpu/lowering.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace treadle::cpu {
namespace {

Norm lower(const RmsNorm& norm) { return {norm.weight.to_floats(), norm.epsilon}; }

std::optional<Norm> lower(const std::optional<RmsNorm>& norm) {
  return norm ? std::optional(lower(*norm)) : std::nullopt;
}

LoweredJoin lower(const Join& join) { return {lower(join.norm), join.scale}; }

Gate lower(const GatedActivation& activation) {
  return {activation.alpha, activation.clamp, activation.up_offset, activation.cubic};
}

int intern(const Rope& rope, std::vector<Rope>& ropes) {
  const auto index = std::ranges::find(ropes, rope) - ropes.begin();
  if (index == std::ssize(ropes)) ropes.push_back(rope);
  return static_cast<int>(index);
}

PackedMatrix pack_inputs(const AttentionBlock& block, Packer& packer) {
  if (block.borrows_state) {
    return block.output_gate ? packer.add({block.query, *block.output_gate})
                             : packer.add({block.query});
  }
  return block.output_gate ? packer.add({block.query, block.key, block.value, *block.output_gate})
                           : packer.add({block.query, block.key, block.value});
}

LoweredBlock lower(const AttentionBlock& block, LoweredModel& model) {
  if (!(block.scale > 0)) fail("expected a positive attention scale, found {}", block.scale);
  LoweredAttention lowered{
      .norm = lower(block.norm),
      .qkv = pack_inputs(block, model.packer),
      .output = model.packer.add({block.output}),
      .heads = block.heads,
      .kv_heads = block.kv_heads,
      .head_size = block.head_size,
      .scale = block.scale,
      .window = block.window,
      .value_norm = lower(block.value_norm),
      .rope = intern(block.rope, model.ropes),
      .state = block.state,
      .borrows = block.borrows_state,
      .gated = block.output_gate.has_value(),
      .join = lower(block.join),
  };
  if (block.sinks) lowered.sinks = block.sinks->to_floats();
  if (block.qk_norm) {
    lowered.query_norm = lower(block.qk_norm->query);
    if (!block.borrows_state) lowered.key_norm = lower(block.qk_norm->key);
  }
  for (LoweredBlock& earlier : model.blocks) {
    auto* const writer = std::get_if<LoweredAttention>(&earlier);
    if (writer != nullptr && writer->state == block.state) writer->lends = !writer->borrows;
  }
  return lowered;
}

LoweredBlock lower(const MlpBlock& block, LoweredModel& model) {
  return LoweredMlp{lower(block.norm), model.packer.add({block.gate, block.up}),
                    model.packer.add({block.down}), lower(block.activation), lower(block.join)};
}

LoweredShared lower(const SharedExpert& shared, Packer& packer) {
  return {lower(shared.norm), packer.add({shared.gate, shared.up}), packer.add({shared.down}),
          shared.weight ? std::optional(packer.add({*shared.weight})) : std::nullopt,
          lower(shared.output_norm)};
}

LoweredBlock lower(const ExpertsBlock& block, LoweredModel& model) {
  LoweredExperts lowered{
      {lower(block.norm), model.packer.add({block.gate_up}, Packer::Rows::even_then_odd),
       model.packer.add({block.down}), lower(block.activation), lower(block.join)},
      model.packer.add({block.router}),
      block.active,
      lower(block.router_norm),
      lower(block.routed_norm)};
  if (block.expert_scales) lowered.expert_scales = block.expert_scales->to_floats();
  if (block.shared) lowered.shared = lower(*block.shared, model.packer);
  return lowered;
}

LoweredBlock lower(const DeltaNetBlock& block, LoweredModel& model) {
  const std::vector<float> by_channel = block.convolution.to_floats();
  std::vector<float> by_tap(by_channel.size());
  for (size_t i = 0; i < by_channel.size(); ++i) {
    by_tap[i % block.taps * block.channels() + i / block.taps] = by_channel[i];
  }
  return LoweredDeltaNet{
      .norm = lower(block.norm),
      .inputs = model.packer.add({block.query_key_value, block.output_gate}),
      .controls = model.packer.add({block.decay, block.strength}),
      .output = model.packer.add({block.output}),
      .shape = shape_of(block),
      .convolution = std::move(by_tap),
      .decay_rates = block.decay_rates.to_floats(),
      .decay_bias = block.decay_bias.to_floats(),
      .head_norm = lower(block.head_norm),
      .state = block.state,
  };
}

LoweredBlock lower(const SideBlock& block, LoweredModel& model) {
  return LoweredSide{model.packer.add({block.gate}), model.packer.add({block.down}),
                     lower(block.activation), block.index, lower(block.join)};
}

using Matrices = std::vector<PackedMatrix*>;

/// In the order of their use.
Matrices matrices_of(LoweredAttention& block) { return {&block.qkv, &block.output}; }
Matrices matrices_of(LoweredDeltaNet& block) {
  return {&block.inputs, &block.controls, &block.output};
}
Matrices matrices_of(LoweredMlp& block) { return {&block.gate_up, &block.down}; }
Matrices matrices_of(LoweredSide& block) { return {&block.input, &block.down}; }
Matrices matrices_of(LoweredExperts& block) {
  Matrices matrices{&block.router, &block.stack.gate_up, &block.stack.down};
  if (block.shared)
    matrices.insert(matrices.begin(), {&block.shared->gate_up, &block.shared->down});
  return matrices;
}

/// Tells each section which follows it, unless that is a stack, of which the router has yet to
/// choose.
void link_sections(LoweredModel& model) {
  Section* last = &model.head.sections.back();
  const auto link = [&](const Matrices& matrices) {
    for (PackedMatrix* matrix : matrices) {
      for (Section& section : matrix->sections) {
        std::exchange(last, &section)->next = matrix->count == 1 ? &section : nullptr;
      }
    }
  };
  for (LoweredBlock& block : model.blocks) {
    std::visit([&](auto& typed) { link(matrices_of(typed)); }, block);
  }
  link({&model.head});
}

}  // namespace

DeltaShape shape_of(const DeltaNetBlock& block) {
  return {block.key_heads, block.value_heads, block.key_size, block.value_size, block.taps};
}

LoweredModel lower(const ModelSpec& spec, ThreadPool& pool) {
  LoweredModel model{.width = spec.width,
                     .embedding_scale = spec.embedding_scale,
                     .final_norm = lower(spec.final_norm),
                     .logit_cap = spec.logit_cap};
  model.embedding = model.packer.add({Linear{spec.embedding}});
  if (const auto& side = spec.side_inputs) {
    model.side_inputs = {model.packer.add({Linear{side->table}}),
                         model.packer.add({Linear{side->projection}}), side->table_scale,
                         lower(side->norm)};
  }
  for (const Block& block : spec.blocks) {
    model.blocks.push_back(
        std::visit([&](const auto& typed) { return lower(typed, model); }, block));
  }
  model.head = model.embedding;
  if (!spec.tied()) model.head = model.packer.add({Linear{spec.head}});
  link_sections(model);
  model.packer.read(pool);
  return model;
}

}  // namespace treadle::cpu
