#include "families/decoder.h"

namespace treadle::families {

ModelSpec mistral(const JsonObject& config, const Checkpoint& tensors) {
  // A multimodal checkpoint's text config leaves out even the sizes, where they equal these.
  constexpr std::string_view kDefaults = R"({
      "hidden_size": 4096, "intermediate_size": 14336, "max_position_embeddings": 131072,
      "num_attention_heads": 32, "num_hidden_layers": 32, "num_key_value_heads": 8,
      "rms_norm_eps": 1e-6, "rope_theta": 10000, "sliding_window": 4096, "vocab_size": 32000
  })";
  const Decoder decoder(config, kDefaults, tensors);

  std::vector<Block> blocks;
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    blocks.emplace_back(decoder.attention(layer, decoder.has_window()));
    blocks.emplace_back(decoder.swiglu(layer, /*bias=*/false));
  }
  return decoder.finish(std::move(blocks));
}

}  // namespace treadle::families
