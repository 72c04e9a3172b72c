#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/delta_net.h"
#include "backend/cuda/kernels/pointwise.h"
#include "backend/cuda/lower/weights.h"
#include "model/spec.h"

namespace treadle::cuda {

struct DeviceJoin {
  DeviceNorm norm;
  float scale = 1;
};

/// Attention blocks that differ only in their weights. They share page tables and work lists.
struct LayerGroup {
  AttentionShape shape;
  Rope rope;
  const float* frequencies = nullptr;
  int layers = 0;        ///< That write keys and values.
  int readers = 0;       ///< Those, and the ones that borrow theirs.
  int tail_readers = 0;  ///< Those of the readers that are in the program's tail.
};

struct AttentionOp {
  /// The queries, then the keys and values unless they are borrowed, then the gate if there is one.
  PackedLinear query_key_value;
  PackedLinear output;
  DeviceNorm query_norm, key_norm, value_norm;
  const float* sinks = nullptr;
  float scale = 0;
  int group = 0;
  int layer = 0;  ///< Within the group.
  bool borrows = false;
  bool reads_last = true;  ///< No later block borrows its keys and values.
  int first_gate = 0;      ///< The gate's first row, if there is one.
  DeviceJoin join;

  /// Whether the first product's epilogue can finish the heads.
  bool is_plain() const { return !query_norm && !value_norm && first_gate == 0; }
};

struct DeltaNetOp {
  /// The queries, keys, values and output gate, then the rows of `gates` if that is empty.
  PackedLinear input;
  std::optional<PackedLinear> gates;  ///< The decays and strengths, if their encoding differs.
  PackedLinear output;
  DeltaWeights weights;
  int first_state = 0;  ///< In a slot.

  int head_rows() const { return (weights.heads() + weights.value_heads) * kDeltaSize; }
};

struct MlpOp {
  PackedLinear gate_up;
  PackedLinear down;
  Activation activation;
  DeviceJoin join;
};

struct ExpertsOp {
  struct Shared {
    PackedLinear gate_up;
    PackedLinear down;
    DeviceNorm norm, output_norm;
  };

  PackedLinear router;
  PackedLinear gate_up;
  PackedLinear down;
  Activation activation;
  int experts = 0;
  int active = 0;
  bool ends_with_shared = false;  ///< As in `Routing`. The two counts above then include it.
  int logit_count = 0;
  DeviceNorm router_norm, routed_norm;
  const float* scales = nullptr;
  std::optional<Shared> shared;  ///< Unless it is in the stack.
  DeviceJoin join;

  /// Whether the routed experts' sum or the shared expert's output has a norm of its own.
  bool has_branches() const { return routed_norm || (shared && shared->output_norm); }
};

struct SideOp {
  PackedLinear gate;
  PackedLinear down;
  Activation activation;
  int index = 0;
  DeviceJoin join;
};

using Op = std::variant<AttentionOp, DeltaNetOp, MlpOp, ExpertsOp, SideOp>;

struct DeviceSideInputs {
  PackedLinear projection;
  SideInputParams params;  ///< But for the step's arrays.
};

/// A model lowered for the device.
struct Program {
  int width = 0;
  PackedMatrix embedding;
  float embedding_scale = 1;
  std::optional<DeviceSideInputs> side_inputs;
  const float* ones = nullptr;  ///< With side inputs: the weight of a stream that has no norm.
  std::vector<Op> ops;
  /// The ops from here on write no state, so they take only the tokens that have outputs.
  int tail = 0;
  std::vector<DeviceNorm> norms;  ///< Before each op, and then before the head.
  PackedMatrix head;
  float logit_cap = 0;
  int delta_states = 0;  ///< In a slot.
  std::vector<LayerGroup> groups;
  Weights weights;

  int padded_width() const { return embedding.columns(); }
  int side_stride() const { return side_inputs ? side_inputs->projection.weights.rows() : 0; }
};

/// Refuses what the kernels cannot run. Matrices are not read until `weights.load()`.
Program lower(const ModelSpec& spec, Weights weights = Weights());

}  // namespace treadle::cuda
