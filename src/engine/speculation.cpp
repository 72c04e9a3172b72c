// What speculation costs, and what a draft model needs.

#include <algorithm>

#include "engine/engine.h"
#include "engine/model_drafter.h"

namespace treadle {
namespace {

double bytes(const Matrix& matrix) {
  return static_cast<double>(packed_bytes(matrix)) / matrix.count;
}

/// The weights that one token reads.
struct TokenBytes {
  double shared = 0;  ///< Every token of a step reads the same ones.
  double routed = 0;

  void operator()(const AttentionBlock& block) {
    shared += bytes(block.query.weight) + bytes(block.output.weight);
    if (!block.borrows_state) shared += bytes(block.key.weight) + bytes(block.value.weight);
    if (block.output_gate) shared += bytes(block.output_gate->weight);
  }
  void operator()(const MlpBlock& block) {
    shared += bytes(block.gate.weight) + bytes(block.up.weight) + bytes(block.down.weight);
  }
  void operator()(const ExpertsBlock& block) {
    routed += block.active * (bytes(block.gate_up.weight) + bytes(block.down.weight));
    if (const auto& expert = block.shared) {
      shared += bytes(expert->gate.weight) + bytes(expert->up.weight) + bytes(expert->down.weight);
    }
  }
  void operator()(const DeltaNetBlock& block) {
    for (const Linear* linear : {&block.query_key_value, &block.output_gate, &block.output}) {
      shared += bytes(linear->weight);
    }
  }
  void operator()(const SideBlock& block) {
    shared += bytes(block.gate.weight) + bytes(block.down.weight);
  }
  double total() const { return shared + routed; }
};

TokenBytes token_bytes(const ModelSpec& spec) {
  TokenBytes sum{.shared = bytes(spec.head)};
  for (const Block& block : spec.blocks) std::visit(sum, block);
  return sum;
}

}  // namespace

DraftCosts estimate_draft_costs(Device device, const ModelSpec& model,
                                const ModelSpec* draft_model) {
  const bool gpu = device != Device::cpu;
  const TokenBytes target = token_bytes(model);
  // A step is bound by the weights that it reads. Another token adds only arithmetic, except that
  // it mostly goes to experts of its own.
  const double arithmetic = gpu ? 0.04 : 0.12;
  DraftCosts costs{.verify = static_cast<float>(arithmetic + 0.7 * target.routed / target.total())};
  if (draft_model != nullptr) {
    // However small the model, a step on CUDA takes as long as reading this many bytes.
    const double overhead = device == Device::cuda ? 1e9 : 0;
    costs.draft = static_cast<float>((token_bytes(*draft_model).total() + overhead) /
                                     (target.total() + overhead));
  }
  return costs;
}

ExecutorOptions draft_executor_options(ExecutorOptions target) {
  const int most = ModelDrafter::kMaxSequences;
  target.max_sequences = target.max_sequences > 0 ? std::min(target.max_sequences, most) : most;
  target.fit_sequences = true;
  target.snapshots = true;  // Recurrent state is saved in them while it drafts.
  target.max_step_tokens = 512;
  target.max_model_len = 0;
  target.kv_cache_bytes = int64_t{2} << 30;
  target.distributions = ModelDrafter::kDistributions;
  return target;
}

}  // namespace treadle
