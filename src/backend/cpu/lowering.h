#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "backend/cpu/kernels/delta_net.h"
#include "backend/cpu/packer.h"
#include "model/spec.h"

namespace treadle::cpu {

struct Norm {
  std::vector<float> weight;
  float epsilon = 0;
};

struct LoweredJoin {
  std::optional<Norm> norm;
  float scale = 1;
};

struct LoweredAttention {
  Norm norm;
  PackedMatrix qkv;  ///< The queries, then any keys and values, then any gates.
  PackedMatrix output;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float scale = 0;
  int window = 0;
  std::vector<float> sinks;
  std::optional<Norm> query_norm, key_norm, value_norm;
  int rope = 0;  ///< Index in `LoweredModel::ropes`.
  int state = 0;
  bool borrows = false;
  bool lends = false;  ///< A later block borrows its state.
  bool gated = false;
  LoweredJoin join;
};

struct LoweredDeltaNet {
  Norm norm;
  PackedMatrix inputs;    ///< The channels, then the output gates.
  PackedMatrix controls;  ///< The decays, then the strengths.
  PackedMatrix output;
  DeltaShape shape;
  std::vector<float> convolution;  ///< [taps, channels]
  std::vector<float> decay_rates, decay_bias;
  Norm head_norm;
  int state = 0;
};

struct LoweredMlp {
  Norm norm;
  PackedMatrix gate_up, down;
  Gate gate;
  LoweredJoin join;
};

struct LoweredShared {
  std::optional<Norm> norm;
  PackedMatrix gate_up, down;
  std::optional<PackedMatrix> weight;
  std::optional<Norm> output_norm;
};

struct LoweredExperts {
  LoweredMlp stack;
  PackedMatrix router;
  int active = 0;
  std::optional<Norm> router_norm, routed_norm;
  std::vector<float> expert_scales;
  std::optional<LoweredShared> shared;
};

struct LoweredSideInputs {
  PackedMatrix table, projection;
  float table_scale = 1;
  Norm norm;
};

struct LoweredSide {
  PackedMatrix input, down;
  Gate gate;
  int index = 0;
  LoweredJoin join;
};

using LoweredBlock =
    std::variant<LoweredAttention, LoweredMlp, LoweredExperts, LoweredDeltaNet, LoweredSide>;

/// A model with its weights in memory, as the kernels want them.
struct LoweredModel {
  int width = 0;
  PackedMatrix embedding;
  float embedding_scale = 1;
  std::optional<LoweredSideInputs> side_inputs;
  std::vector<LoweredBlock> blocks;
  Norm final_norm;
  PackedMatrix head;
  float logit_cap = 0;
  std::vector<Rope> ropes;  ///< Distinct.
  Packer packer;            ///< Owns the matrices.
};

DeltaShape shape_of(const DeltaNetBlock& block);

/// `spec` is valid.
LoweredModel lower(const ModelSpec& spec, ThreadPool& pool);

}  // namespace treadle::cpu
