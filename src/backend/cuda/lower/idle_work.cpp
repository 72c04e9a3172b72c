#include "backend/cuda/lower/idle_work.h"

#include "base/integers.h"

namespace treadle::cuda {
namespace {

/// About as long as the bus idles around a small kernel.
constexpr double kIdleNanoseconds = 1800;

/// That much of what a product's ring cannot hold, from tiles all over it, so that the bus still
/// has work throughout. `second` gives other tiles.
Prefetch share_of(const PackedMatrix& weights, bool second = false) {
  const DeviceTraits& device = device_traits();
  const LinearPlan plan = plan_linear(weights, 1, Berth::guest, device);
  const int held = plan.stages * plan.stage_slabs;
  if (held >= weights.slabs) return {};
  const int bundles = weights.tiles / bundle_tiles(weights.format);
  const int slab_bytes = bundle_tiles(weights.format) * weights.unit_bytes();
  const int run_bytes = (weights.slabs - held) * slab_bytes;
  const int wanted = static_cast<int>(kIdleNanoseconds * device.bytes_per_nanosecond / run_bytes);
  const int step = std::max(2, ceil_div(bundles, std::max(wanted, 1)));
  const int first = second ? step / 2 : 0;
  return {.first = weights.data + (int64_t{first} * weights.slabs + held) * slab_bytes,
          .stride = int64_t{step} * weights.slabs * slab_bytes,
          .run_bytes = run_bytes,
          .runs = ceil_div(bundles - first, step)};
}

/// The matrix that an op starts with, unless that depends on the token.
PackedMatrix first_matrix(const Op& op) {
  if (const auto* attention = std::get_if<AttentionOp>(&op))
    return attention->query_key_value.weights;
  if (const auto* delta_net = std::get_if<DeltaNetOp>(&op)) return delta_net->input.weights;
  if (const auto* mlp = std::get_if<MlpOp>(&op)) return mlp->gate_up.weights;
  return {};
}

/// Around the small kernels between two products. The second looks ahead in its own weights.
void plan_gap(PackedLinear& before, PackedLinear& after, const PackedMatrix& next) {
  before.idle_work.at_the_end = share_of(after.weights);
  if (before.idle_work.at_the_end.runs > 0 || next.tiles == 0) return;
  before.idle_work.at_the_end = share_of(next);
  after.idle_work.while_waiting = share_of(next, /*second=*/true);
}

}  // namespace

void plan_idle_work(Program& program) {
  for (size_t index = 0; index + 1 < program.ops.size(); ++index) {
    Op& op = program.ops[index];
    const PackedMatrix next = first_matrix(program.ops[index + 1]);
    if (auto* attention = std::get_if<AttentionOp>(&op)) {
      plan_gap(attention->query_key_value, attention->output, next);
    } else if (auto* experts = std::get_if<ExpertsOp>(&op); experts && next.tiles > 0) {
      experts->gate_up.idle_work.while_waiting = share_of(next);
    }
  }
}

}  // namespace treadle::cuda
