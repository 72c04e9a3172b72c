#pragma once

#include <vector>

#include "families/decoder.h"

namespace treadle::families {

// What the generations of Gemma share.

/// The norm of this name in a layer, as what a block's output passes through.
Join normed_join(const Decoder& decoder, int layer, std::string_view name);

/// An MLP between two norms.
MlpBlock gemma_mlp(const Decoder& decoder, int layer, int inner);

/// `Decoder::finish`, with scaled embeddings and capped logits.
ModelSpec finish_gemma(const Decoder& decoder, std::vector<Block> blocks);

}  // namespace treadle::families
