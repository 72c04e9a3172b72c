#include "families/decoder.h"

namespace treadle::families {

ModelSpec llama(const JsonObject& config, const Checkpoint& tensors) {
  constexpr std::string_view kDefaults = R"({
      "hidden_size": 4096, "intermediate_size": 11008, "max_position_embeddings": 2048,
      "num_attention_heads": 32, "num_hidden_layers": 32, "rms_norm_eps": 1e-6, "rope_theta": 10000
  })";
  const Decoder decoder(config, kDefaults, tensors);

  std::vector<Block> blocks;
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    blocks.emplace_back(decoder.attention(layer, /*slides=*/false));
    blocks.emplace_back(decoder.swiglu(layer, config.flag("mlp_bias", false)));
  }
  return decoder.finish(std::move(blocks));
}

}  // namespace treadle::families
