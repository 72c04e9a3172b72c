#pragma once

#include <cstdint>
#include <memory>

#include "format/tensor_source.h"

namespace treadle {

struct RandomWeights {
  enum class Scale {
    /// Each block adds about as much as the residual stream holds, attention is uneven and clamps
    /// are reached, so that every feature of a model changes its output.
    test,
    /// Embeddings dominate the residual stream, so that routing depends on the token and spreads
    /// over the experts at any depth.
    benchmark,
  };

  Scale scale = Scale::test;
  DType dtype = DType::bf16;  ///< Of every floating-point tensor.
  uint64_t seed = 0;
};

/// Makes any tensor asked for. Its bytes are a function of the seed, its name and their offset, and
/// take no memory. Floating-point values are finite and never zero.
std::unique_ptr<TensorSource> random_tensors(const RandomWeights& weights);

}  // namespace treadle
