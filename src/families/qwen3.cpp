#include "families/decoder.h"

namespace treadle::families {

ModelSpec qwen3(const JsonObject& config, const TensorSource& tensors) {
  constexpr std::string_view kDefaults = R"({
      "head_dim": 128, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 10000
  })";
  const Decoder decoder(config, kDefaults, tensors);
  const bool windows = config.flag("use_sliding_window", false) && config.has("sliding_window");
  const int first_sliding = config.integer("max_window_layers", {0, kCounts.high}, 28);

  std::vector<Block> blocks;
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    AttentionBlock attention = decoder.attention(layer, windows && layer >= first_sliding);
    attention.qk_norm = {decoder.norm(in_layer(layer, "self_attn.q_norm"), attention.head_size),
                         decoder.norm(in_layer(layer, "self_attn.k_norm"), attention.head_size)};
    blocks.emplace_back(std::move(attention));
    blocks.emplace_back(decoder.swiglu(layer, /*bias=*/false));
  }
  return decoder.finish(std::move(blocks));
}

}  // namespace treadle::families
