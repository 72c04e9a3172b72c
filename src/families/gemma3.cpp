#include <cmath>

#include "families/gemma.h"

namespace treadle::families {

ModelSpec gemma3(const JsonObject& file, const Checkpoint& tensors) {
  constexpr std::string_view kDefaults = R"({
      "head_dim": 256, "hidden_size": 2304, "intermediate_size": 9216,
      "max_position_embeddings": 131072, "num_attention_heads": 8, "num_hidden_layers": 26,
      "num_key_value_heads": 4, "query_pre_attn_scalar": 256, "rms_norm_eps": 1e-6,
      "rope_local_base_freq": 10000, "rope_theta": 1000000, "sliding_window": 4096,
      "sliding_window_pattern": 6, "tie_word_embeddings": true, "vocab_size": 262208
  })";
  const Decoder decoder(file, kDefaults, tensors, {.norms_add_one = true, .gelu = true});
  const JsonObject& config = decoder.config();
  if (config.has("attn_logit_softcapping")) config.refuse("attn_logit_softcapping", "null");
  if (config.flag("use_bidirectional_attention", false)) {
    config.refuse("use_bidirectional_attention", "false");
  }
  const int period = config.integer("sliding_window_pattern", kCounts);
  const double scale = 1 / std::sqrt(config.number("query_pre_attn_scalar", {1e-6, 1e12}));

  std::vector<Block> blocks;
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    AttentionBlock attention = decoder.normed_attention(layer, (layer + 1) % period != 0);
    attention.scale = static_cast<float>(scale);
    attention.join = normed_join(decoder, layer, "post_attention_layernorm");
    blocks.emplace_back(std::move(attention));
    blocks.emplace_back(gemma_mlp(decoder, layer, config.integer("intermediate_size", kWidths)));
  }
  return finish_gemma(decoder, std::move(blocks));
}

}  // namespace treadle::families
