#include <algorithm>
#include <cmath>
#include <cstring>

#include "families/decoder.h"
#include "format/tensor_views.h"

namespace treadle::families {
namespace {

constexpr std::string_view kDefaults = R"({
    "full_attention_interval": 4, "head_dim": 256, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
    "linear_value_head_dim": 128, "max_position_embeddings": 32768, "num_experts_per_tok": 8,
    "partial_rotary_factor": 0.25, "rms_norm_eps": 1e-6, "rope_theta": 10000
})";

/// Reordering takes an index for each row.
constexpr int kMaxHeadRows = 1 << 15;

/// RoPE turns only the first `2 * pairs` dimensions, i with i + pairs. In this order they are half
/// a head apart, as in any other model, and no product of a query and a key changes.
std::vector<int> turning_order(int size, int pairs) {
  std::vector<int> order;
  int still = 2 * pairs;
  for (int half = 0; half < 2; ++half) {
    for (int i = 0; i < size / 2; ++i) order.push_back(i < pairs ? half * pairs + i : still++);
  }
  return order;
}

/// From each `stride` rows, the head that begins at `first`, with its dimensions in `order`.
Linear heads_of(const Linear& linear, int stride, int first, const std::vector<int>& order) {
  std::vector<int> rows;
  for (int head = first; head < linear.weight.rows; head += stride) {
    for (const int dimension : order) rows.push_back(head + dimension);
  }
  Linear selected{select_rows(linear.weight, rows)};
  if (linear.bias) selected.bias = select_rows(*linear.bias, linear.weight.rows, rows);
  return selected;
}

/// A head's norm in `order`. It takes over RoPE's scale, which only the turning dimensions get.
RmsNorm reordered(const RmsNorm& norm, const std::vector<int>& order, int pairs, float scale) {
  const auto read = [=](size_t, std::span<std::byte> out) {
    const std::vector<float> stored = norm.weight.to_floats();
    std::vector<float> weights(order.size());
    for (size_t i = 0; i < order.size(); ++i) {
      weights[i] = stored[order[i]] * (order[i] < 2 * pairs ? scale : 1);
    }
    std::memcpy(out.data(), weights.data(), out.size());
  };
  return {computed(norm.weight.name, DType::f32, norm.weight.shape, read), norm.epsilon};
}

AttentionBlock gated_attention(const Decoder& decoder, int layer, int state) {
  AttentionBlock block = decoder.attention_frame(layer, /*slides=*/false);
  const int size = block.head_size;
  const auto pairs = static_cast<int>(block.rope.frequencies.size());
  if (size % 2 != 0) decoder.config().refuse("head_dim", "an even number");
  if (std::max(block.heads, block.kv_heads) * size > kMaxHeadRows) {
    decoder.config().refuse("head_dim", "at most 32,768 dimensions in all the heads");
  }
  const std::vector<int> order = turning_order(size, pairs);
  const auto norm = [&](std::string_view name) {
    return reordered(decoder.norm(in_layer(layer, name), size), order, pairs, block.rope.scale);
  };

  // Each head's query is stored beside its gate.
  const Linear both = decoder.attention_input(layer, "q_proj", 2 * block.heads * size);
  block.query = heads_of(both, 2 * size, 0, order);
  block.output_gate = heads_of(both, 2 * size, size, turning_order(size, 0));
  block.key =
      heads_of(decoder.attention_input(layer, "k_proj", block.kv_heads * size), size, 0, order);
  block.value = decoder.attention_input(layer, "v_proj", block.kv_heads * size);
  block.qk_norm = {norm("self_attn.q_norm"), norm("self_attn.k_norm")};
  block.rope.frequencies.resize(size / 2);
  block.rope.scale = 1;
  block.state = state;
  return block;
}

DeltaNetBlock delta_net(const Decoder& decoder, int layer, int state) {
  const JsonObject& config = decoder.config();
  const int width = decoder.width();
  DeltaNetBlock block{.norm = decoder.norm(in_layer(layer, "input_layernorm"), width),
                      .key_heads = config.integer("linear_num_key_heads", kCounts),
                      .value_heads = config.integer("linear_num_value_heads", kCounts),
                      .key_size = config.integer("linear_key_head_dim", kCounts),
                      .value_size = config.integer("linear_value_head_dim", kCounts),
                      .taps = config.integer("linear_conv_kernel_dim", kCounts),
                      .state = state};
  const int heads = block.value_heads, inner = heads * block.value_size;
  const std::string name = in_layer(layer, "linear_attn.");
  block.query_key_value = decoder.linear(name + "in_proj_qkv", block.channels(), width, false);
  block.output_gate = decoder.linear(name + "in_proj_z", inner, width, false);
  block.decay = decoder.linear(name + "in_proj_a", heads, width, false, Role::router);
  block.strength = decoder.linear(name + "in_proj_b", heads, width, false, Role::router);
  block.output = decoder.linear(name + "out_proj", width, inner, false);
  block.convolution = decoder.tensor(
      {name + "conv1d.weight", {block.channels(), 1, block.taps}, Role::projection, block.taps});
  block.decay_rates = map_floats(decoder.tensor({name + "A_log", {heads}, Role::log_rates}),
                                 [](float log) { return std::exp(log); });
  block.decay_bias = decoder.tensor({name + "dt_bias", {heads}, Role::bias});
  // Unlike the other norms, this one is stored as it is used.
  block.head_norm = {decoder.tensor({name + "norm.weight", {block.value_size}, Role::norm}),
                     block.norm.epsilon};
  return block;
}

ExpertsBlock experts(const Decoder& decoder, int layer) {
  const JsonObject& config = decoder.config();
  const int count = config.integer("num_experts", kCounts), width = decoder.width();
  const std::string name = in_layer(layer, "mlp.");
  ExpertsBlock block = decoder.mixture(
      decoder.norm(in_layer(layer, "post_attention_layernorm"), width), name + "experts",
      name + "gate", count, config.integer("num_experts_per_tok", {1, count}));
  MlpBlock mlp = decoder.mlp(block.norm, name + "shared_expert",
                             config.integer("shared_expert_intermediate_size", kWidths));
  block.shared = {
      .gate = std::move(mlp.gate),
      .up = std::move(mlp.up),
      .down = std::move(mlp.down),
      .weight = decoder.linear(name + "shared_expert_gate", 1, width, false, Role::router)};
  return block;
}

ModelSpec hybrid(const JsonObject& file, const Checkpoint& tensors, bool routed) {
  const Decoder decoder(
      file, kDefaults, tensors,
      {.norms_add_one = true, .partial_rope = true, .local_layer = "linear_attention"});
  const JsonObject& config = decoder.config();
  if (const std::string gate = config.text("output_gate_type", "silu");
      gate != "silu" && gate != "swish") {
    config.refuse("output_gate_type", "\"silu\" or \"swish\"");
  }
  const int period = config.integer("full_attention_interval", kCounts);

  std::vector<Block> blocks;
  int delta_nets = 0;
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    if (decoder.is_local(layer, (layer + 1) % period != 0)) {
      blocks.emplace_back(delta_net(decoder, layer, delta_nets++));
    } else {
      blocks.emplace_back(gated_attention(decoder, layer, layer - delta_nets));
    }
    blocks.push_back(routed ? Block(experts(decoder, layer)) : decoder.swiglu(layer, false));
  }
  return decoder.finish(std::move(blocks));
}

}  // namespace

ModelSpec qwen3_5(const JsonObject& config, const Checkpoint& tensors) {
  return hybrid(config, tensors, /*routed=*/false);
}

ModelSpec qwen3_5_moe(const JsonObject& config, const Checkpoint& tensors) {
  return hybrid(config, tensors, /*routed=*/true);
}

}  // namespace treadle::families
