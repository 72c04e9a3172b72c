#include <fmt/format.h>

#include <array>
#include <cmath>
#include <cstdlib>
#include <numbers>

#include "families/gemma.h"
#include "format/tensor_views.h"

namespace treadle::families {
namespace {

constexpr std::string_view kDefaults = R"({
    "global_head_dim": 512, "head_dim": 256, "hidden_size_per_layer_input": 256,
    "max_position_embeddings": 131072, "num_attention_heads": 8, "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6, "sliding_window": 512, "tie_word_embeddings": true, "vocab_size": 262144,
    "rope_parameters": {
      "sliding_attention": {"rope_theta": 1e4},
      "full_attention": {
        "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6
      }
    }
})";

/// Full-attention layers have larger heads. A config lists such layers, or has `global` fields.
Decoder sized_for(const Decoder& decoder, int layer, bool slides) {
  const JsonObject& config = decoder.config();
  if (config.has("per_layer_config")) {
    const JsonObject layers = config.object("per_layer_config");
    const std::vector<std::string> keys = layers.keys();
    if (std::ssize(keys) > kCounts.high) config.refuse("per_layer_config", "a key for each layer");
    for (const std::string& key : keys) {
      if (std::strtol(key.c_str(), nullptr, 10) == layer) return decoder.with(layers.object(key));
    }
    return decoder;
  }
  if (slides) return decoder;
  int kv_heads = config.integer("num_key_value_heads", kCounts);
  if (config.flag("attention_k_eq_v", false)) {
    kv_heads = config.integer("num_global_key_value_heads", kCounts, kv_heads);
  }
  return decoder.with(
      JsonObject::parse(fmt::format(R"({{"head_dim": {}, "num_key_value_heads": {}}})",
                                    config.integer("global_head_dim", kCounts), kv_heads),
                        "the global fields"));
}

/// `writer` is the layer whose keys and values it reads.
AttentionBlock attention(const Decoder& decoder, int layer, bool slides, int writer) {
  AttentionBlock block = decoder.attention_frame(layer, slides);
  const int size = block.head_size;
  block.query = decoder.attention_input(layer, "q_proj", block.heads * size);
  block.qk_norm = {decoder.norm(in_layer(layer, "self_attn.q_norm"), size, Role::query_norm)};
  block.scale = 1;
  block.join = normed_join(decoder, layer, "post_attention_layernorm");
  block.state = writer;
  block.borrows_state = writer != layer;
  if (block.borrows_state) return block;

  block.key = decoder.attention_input(layer, "k_proj", block.kv_heads * size);
  block.value = !slides && decoder.config().flag("attention_k_eq_v", false)
                    ? block.key
                    : decoder.attention_input(layer, "v_proj", block.kv_heads * size);
  const RmsNorm norm = decoder.norm(in_layer(layer, "self_attn.k_norm"), size);
  block.qk_norm->key = norm;
  block.value_norm = {map_floats(norm.weight, [](float) { return 1.0F; }), norm.epsilon};
  return block;
}

/// Routed experts beside the MLP. Each side has a norm before it and one after it.
ExpertsBlock beside(MlpBlock mlp, const Decoder& decoder, int layer) {
  const JsonObject& config = decoder.config();
  const int count = config.integer("num_experts", kCounts), width = decoder.width();
  const auto norm = [&](std::string_view name) {
    return decoder.norm(in_layer(layer, name), width);
  };
  ExpertsBlock block = decoder.mixture(norm("pre_feedforward_layernorm_2"),
                                       in_layer(layer, "experts"), in_layer(layer, "router.proj"),
                                       count, config.integer("top_k_experts", {1, count}));

  const Tensor scale = decoder.tensor({in_layer(layer, "router.scale"), {width}, Role::norm});
  const auto factor = static_cast<float>(1 / std::sqrt(width));
  block.router_norm = {map_floats(scale, [=](float each) { return each * factor; }),
                       block.norm.epsilon};
  block.expert_scales =
      decoder.tensor({in_layer(layer, "router.per_expert_scale"), {count}, Role::norm});
  block.routed_norm = norm("post_feedforward_layernorm_2");
  block.shared = {.gate = std::move(mlp.gate),
                  .up = std::move(mlp.up),
                  .down = std::move(mlp.down),
                  .norm = std::move(mlp.norm),
                  .output_norm = norm("post_feedforward_layernorm_1")};
  block.join = std::move(mlp.join);
  return block;
}

SideBlock side_block(const Decoder& decoder, int layer, int size) {
  const int width = decoder.width();
  return {.gate = decoder.linear(in_layer(layer, "per_layer_input_gate"), size, width, false),
          .down = decoder.linear(in_layer(layer, "per_layer_projection"), width, size, false),
          .activation = decoder.activation(),
          .index = layer,
          .join = normed_join(decoder, layer, "post_per_layer_input_norm")};
}

/// (norm(projection / sqrt(width)) + sqrt(size) * table) / sqrt(2), with the constants folded.
SideInputs side_inputs(const Decoder& decoder, int vocabulary, int size) {
  decoder.config().integer("vocab_size_per_layer_input", {vocabulary, vocabulary}, vocabulary);
  const int all = decoder.layers() * size, width = decoder.width();
  const RmsNorm norm = decoder.norm("per_layer_projection_norm", size);
  const auto shrink = [](float weight) { return weight / std::numbers::sqrt2_v<float>; };
  return {
      .count = decoder.layers(),
      .size = size,
      .table = decoder.linear("embed_tokens_per_layer", vocabulary, all, false, Role::head).weight,
      .table_scale = static_cast<float>(std::sqrt(size / 2.0)),
      .projection = decoder.linear("per_layer_model_projection", all, width, false).weight,
      .norm = {map_floats(norm.weight, shrink), norm.epsilon * static_cast<float>(width)},
  };
}

}  // namespace

ModelSpec gemma4(const JsonObject& file, const Checkpoint& tensors) {
  const Decoder decoder(file, kDefaults, tensors, {.gelu = true});
  const JsonObject& config = decoder.config();
  if (config.text("use_bidirectional_attention", "vision") != "vision") {
    config.refuse("use_bidirectional_attention", "\"vision\" or null");
  }
  const int layers = decoder.layers();
  const int writers = layers - config.integer("num_kv_shared_layers", {0, layers - 1}, 0);
  const int side_size = config.integer("hidden_size_per_layer_input", {0, kCounts.high});

  std::vector<Block> blocks;
  std::array last_writer{-1, -1};  // Of the full layers, and of the sliding ones.
  for (int layer = 0; layer < layers; ++layer) {
    const bool slides = layer + 1 < layers && decoder.is_local(layer, (layer + 1) % 6 != 0);
    int& writer = last_writer[slides ? 1 : 0];
    if (layer < writers) writer = layer;
    if (writer < 0) config.refuse("num_kv_shared_layers", "an unshared layer of each type");
    blocks.emplace_back(attention(sized_for(decoder, layer, slides), layer, slides, writer));

    const int widening = layer >= writers && config.flag("use_double_wide_mlp", false) ? 2 : 1;
    MlpBlock mlp =
        gemma_mlp(decoder, layer, widening * config.integer("intermediate_size", kWidths));
    std::optional<SideBlock> side;
    if (side_size > 0) side = side_block(decoder, layer, side_size);
    (side ? side->join : mlp.join).scale =
        decoder.tensor({in_layer(layer, "layer_scalar"), {1}, Role::norm}).to_floats()[0];

    if (config.flag("enable_moe_block", false)) {
      blocks.emplace_back(beside(std::move(mlp), decoder, layer));
    } else {
      blocks.emplace_back(std::move(mlp));
    }
    if (side) blocks.emplace_back(*std::move(side));
  }
  ModelSpec spec = finish_gemma(decoder, std::move(blocks));
  if (side_size > 0) spec.side_inputs = side_inputs(decoder, spec.vocabulary(), side_size);
  return spec;
}

ModelSpec gemma4_unified(const JsonObject& config, const Checkpoint& tensors) {
  constexpr std::string_view kOwnDefaults = R"({
      "hidden_size_per_layer_input": 0, "max_position_embeddings": 262144, "sliding_window": 1024
  })";
  return gemma4(config.over(JsonObject::parse(kOwnDefaults, "the family's defaults")), tensors);
}

}  // namespace treadle::families
