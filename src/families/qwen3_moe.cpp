#include <algorithm>

#include "families/decoder.h"

namespace treadle::families {
namespace {

constexpr std::string_view kDefaults = R"({
    "max_position_embeddings": 32768, "num_experts_per_tok": 8, "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6, "rope_theta": 10000, "sliding_window": 4096
})";

ExpertsBlock experts(const Decoder& decoder, int layer) {
  const JsonObject& config = decoder.config();
  // Normalised, the largest probabilities are the softmax over the largest logits.
  if (!config.flag("norm_topk_prob", false)) config.refuse("norm_topk_prob", "true");
  const int count = config.integer(
      config.has("num_local_experts") ? "num_local_experts" : "num_experts", kCounts);
  return decoder.mixture(decoder.norm(in_layer(layer, "post_attention_layernorm"), decoder.width()),
                         in_layer(layer, "mlp.experts"), in_layer(layer, "mlp.gate"), count,
                         config.integer("num_experts_per_tok", {1, count}));
}

}  // namespace

ModelSpec qwen3_moe(const JsonObject& config, const Checkpoint& tensors) {
  const Decoder decoder(config, kDefaults, tensors);
  const bool slides = config.flag("use_sliding_window", false) && decoder.has_window();
  const int period = config.integer("decoder_sparse_step", kCounts, 1);
  const std::vector<int64_t> dense = config.integers("mlp_only_layers", {0, kCounts.high});
  if (std::ssize(dense) > kCounts.high) config.refuse("mlp_only_layers", "each layer at most once");

  std::vector<Block> blocks;
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    blocks.emplace_back(decoder.normed_attention(layer, slides));
    if ((layer + 1) % period == 0 && std::ranges::count(dense, layer) == 0) {
      blocks.emplace_back(experts(decoder, layer));
    } else {
      blocks.emplace_back(decoder.swiglu(layer, /*bias=*/false));
    }
  }
  return decoder.finish(std::move(blocks));
}

}  // namespace treadle::families
