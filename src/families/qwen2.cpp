#include "families/decoder.h"

namespace treadle::families {

ModelSpec qwen2(const JsonObject& config, const Checkpoint& tensors) {
  constexpr std::string_view kDefaults = R"({
      "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 10000,
      "sliding_window": 4096
  })";
  const Decoder decoder(config, kDefaults, tensors);

  std::vector<Block> blocks;
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    blocks.emplace_back(decoder.attention(layer, decoder.slides_late(layer), Biases::inputs));
    blocks.emplace_back(decoder.swiglu(layer, /*bias=*/false));
  }
  return decoder.finish(std::move(blocks));
}

}  // namespace treadle::families
