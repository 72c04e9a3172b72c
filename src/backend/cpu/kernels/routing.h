#pragma once

#include <span>
#include <vector>

namespace treadle::cpu {

/// One of the experts that a token goes to.
struct Route {
  int expert = 0;
  float weight = 0;
  int place = 0;  ///< Among all the step's routes, once they are in order of expert.
};

/// Takes the largest logits, ties to the lower index, and weights them by their softmax. The
/// experts are distinct and in range even if logits are NaN.
void choose_experts(std::span<const float> logits, std::span<Route> routes);

/// Gives each route its place, and each expert the end of its places.
void group_by_expert(std::span<Route> routes, int experts, std::vector<int>& ends);

}  // namespace treadle::cpu
