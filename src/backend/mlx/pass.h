#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "backend/mlx/kv_cache.h"
#include "exec/step.h"

namespace treadle::mlx {

/// The graph of one forward pass, while it is being built. Its arrays are float32.
struct Pass {
  /// What one row's tokens attend to.
  struct Context {
    mx::array keys, values;
  };
  struct Routing {
    mx::array experts;         ///< [tokens, active]
    int64_t expert_bytes = 0;  ///< Of one expert.
  };

  KvCache& cache;
  std::span<const Row> rows;
  std::vector<int> counts;  ///< For each row, how many of its last tokens are still in the pass.

  // By token.
  mx::array positions;
  mx::array stream;                      ///< [tokens, width]
  std::optional<mx::array> normed;       ///< The stream after the attention block's norm.
  std::optional<mx::array> side_inputs;  ///< [tokens, count, 1, size]

  std::map<int, std::vector<Context>> contexts;  ///< By state, then by row.
  std::vector<Routing> routings;
  int64_t bytes_read = 0;                                    ///< Apart from the routed experts.
  std::optional<std::pair<mx::array, mx::array>> converted;  ///< The last, from and to.

  /// Consecutive products with one input share its conversion.
  mx::array convert(const mx::array& x, mx::Dtype type) {
    if (!converted || converted->first.id() != x.id() || converted->second.dtype() != type) {
      converted.emplace(x, mx::astype(x, type));
    }
    return converted->second;
  }
};

/// A part of the model that holds its weights, and adds its operations to a pass.
using Stage = std::function<void(Pass&)>;

}  // namespace treadle::mlx
