#pragma once

#include <vector>

#include "backend/mlx/pass.h"
#include "backend/mlx/weights.h"
#include "model/spec.h"

namespace treadle::mlx {

/// A model as functions that build its graph.
struct LoweredModel {
  Weights embedding;
  float embedding_scale = 1;
  /// Gives `Pass::side_inputs` from the tokens' ids, if the model has any.
  std::function<void(Pass&, const mx::array& ids)> side_inputs;
  /// Up to the last write of keys and values.
  std::vector<Stage> for_every_token;
  /// The rest, where a token matters only to its own logits. They leave those in `Pass::stream`.
  std::vector<Stage> for_outputs;
};

/// Throws, naming the block or tensor, if this back end cannot run it. `spec` is valid.
LoweredModel lower(const ModelSpec& spec, Loader& loader);

}  // namespace treadle::mlx
