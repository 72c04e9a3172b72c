#include "families/gemma.h"

#include <cmath>

namespace treadle::families {

Join normed_join(const Decoder& decoder, int layer, std::string_view name) {
  return {decoder.norm(in_layer(layer, name), decoder.width(), Role::output_norm)};
}

MlpBlock gemma_mlp(const Decoder& decoder, int layer, int inner) {
  MlpBlock block =
      decoder.mlp(decoder.norm(in_layer(layer, "pre_feedforward_layernorm"), decoder.width()),
                  in_layer(layer, "mlp"), inner);
  block.join = normed_join(decoder, layer, "post_feedforward_layernorm");
  return block;
}

ModelSpec finish_gemma(const Decoder& decoder, std::vector<Block> blocks) {
  ModelSpec spec = decoder.finish(std::move(blocks));
  spec.embedding_scale = static_cast<float>(std::sqrt(decoder.width()));
  spec.logit_cap =
      static_cast<float>(decoder.config().number("final_logit_softcapping", {1e-6, 1e30}, 0));
  return spec;
}

}  // namespace treadle::families
