#include "backend/cuda/step/traffic.h"

#include "backend/cuda/kernels/kernel_names.h"

namespace treadle::cuda {

using namespace kernel_names;

Traffic::Traffic(const Program& program)
    : state_bytes_(int64_t{2} * program.delta_states * sizeof(DeltaState::matrix)) {
  if (program.side_inputs) body_.count(kSideProjection, program.side_inputs->projection);
  for (int index = 0; const Op& op : program.ops) {
    Part& part = index++ < program.tail ? body_ : tail_;
    std::visit([&](const auto& typed) { part.count(typed); }, op);
  }
  tail_.count(kHead, {program.head});
}

void Traffic::Part::count(std::string_view name, const PackedLinear& linear) {
  each_step[name] += linear.weights.bytes_each();
}

void Traffic::Part::count(const AttentionOp& op) {
  count(kQueryKeyValue, op.query_key_value);
  count(kAttentionOutput, op.output);
}

void Traffic::Part::count(const DeltaNetOp& op) {
  count(kDeltaInput, op.input);
  if (op.gates) count(kDeltaInput, *op.gates);
  count(kDeltaOutput, op.output);
}

void Traffic::Part::count(const MlpOp& op) {
  count(kGateUp, op.gate_up);
  count(kDown, op.down);
}

void Traffic::Part::count(const ExpertsOp& op) {
  each_step[kRouter] += int64_t{op.logit_count} * op.router.weights.columns() * sizeof(Bf16);
  each_expert[kExpertGateUp] += op.gate_up.weights.bytes_each();
  each_expert[kExpertDown] += op.down.weights.bytes_each();
  ++routed_blocks;
  if (op.ends_with_shared) {
    count(kExpertGateUp, op.gate_up);
    count(kExpertDown, op.down);
  }
  if (!op.shared) return;
  count(kSharedGateUp, op.shared->gate_up);
  count(kSharedDown, op.shared->down);
}

void Traffic::Part::count(const SideOp& op) {
  count(kSideGate, op.gate);
  count(kSideDown, op.down);
}

void Traffic::add_step(const StepShape& shape, const StepPlanner& planner) {
  ++body_.steps;
  delta_runs_ += planner.delta_runs();
  delta_scans_ += shape.delta.first_chunks;
  tail_.steps += shape.outputs > 0;
  for (const bool sliding : {false, true}) cache_bytes_[sliding] += planner.cache_bytes(sliding);
}

Traffic::Bytes Traffic::bytes(int64_t experts_used) const {
  Bytes bytes{{kAttention, cache_bytes_[0]},
              {kSlidingAttention, cache_bytes_[1]},
              {kDeltaRecurrence, delta_runs_ * state_bytes_},
              {kDeltaScan, delta_scans_ * state_bytes_}};
  const int routed_blocks = body_.routed_blocks + tail_.routed_blocks;
  Bytes each_expert;
  for (const Part* part : {&body_, &tail_}) {
    for (const auto& [name, each] : part->each_step) bytes[name] += part->steps * each;
    for (const auto& [name, each] : part->each_expert) each_expert[name] += each;
  }
  for (const auto& [name, each] : each_expert) bytes[name] += experts_used * (each / routed_blocks);
  return bytes;
}

ExecutorCounters Traffic::counters(int64_t experts_used) const {
  ExecutorCounters counters{
      .expert_blocks = body_.steps * body_.routed_blocks + tail_.steps * tail_.routed_blocks,
      .distinct_experts = experts_used};
  for (const auto& [name, count] : bytes(experts_used)) counters.bytes_read += count;
  return counters;
}

}  // namespace treadle::cuda
