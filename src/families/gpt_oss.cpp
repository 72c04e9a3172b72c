#include "families/decoder.h"

namespace treadle::families {
namespace {

constexpr std::string_view kDefaults = R"({
    "attention_bias": true, "head_dim": 64, "max_position_embeddings": 131072,
    "num_experts_per_tok": 4, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 150000,
    "sliding_window": 128, "swiglu_limit": 7,
    "rope_parameters": {
      "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false
    }
})";

ExpertsBlock experts(const Decoder& decoder, int layer) {
  const JsonObject& config = decoder.config();
  const int count = config.integer("num_local_experts", kCounts);
  const int inner = config.integer("intermediate_size", kWidths);
  const int width = decoder.width();
  const auto clamp = static_cast<float>(config.number("swiglu_limit", {1e-6, 1e30}));
  const std::string name = in_layer(layer, "mlp.experts");
  const ExpertMatrices stacks =
      decoder.experts({name, count, inner, width, ExpertsRequest::Storage::interleaved});
  const auto bias = [&](const char* part, int rows) {
    return decoder.tensor({name + part, {count, rows}, Role::bias});
  };
  return {
      .norm = decoder.norm(in_layer(layer, "post_attention_layernorm"), width),
      .router = decoder.linear(in_layer(layer, "mlp.router"), count, width, true, Role::router),
      .active = config.integer("num_experts_per_tok", {1, count}),
      .gate_up = {stacks.gate_up, bias(".gate_up_proj_bias", 2 * inner)},
      .down = {stacks.down, bias(".down_proj_bias", width)},
      .activation = {.alpha = 1.702F, .clamp = clamp, .up_offset = 1},
  };
}

}  // namespace

ModelSpec gpt_oss(const JsonObject& config, const Checkpoint& tensors) {
  const Decoder decoder(config, kDefaults, tensors);

  std::vector<Block> blocks;
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    AttentionBlock attention = decoder.attention(layer, /*slides=*/layer % 2 == 0);
    attention.sinks =
        decoder.tensor({in_layer(layer, "self_attn.sinks"), {attention.heads}, Role::sinks});
    blocks.emplace_back(std::move(attention));
    blocks.emplace_back(experts(decoder, layer));
  }
  return decoder.finish(std::move(blocks));
}

}  // namespace treadle::families
