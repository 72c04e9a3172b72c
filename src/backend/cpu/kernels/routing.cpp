#include "backend/cpu/kernels/routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace treadle::cpu {

void choose_experts(std::span<const float> logits, std::span<Route> routes) {
  // An insertion sort that keeps only the best.
  for (size_t expert = 0; expert < logits.size(); ++expert) {
    size_t rank = std::min(expert, routes.size());
    for (; rank > 0 && logits[expert] > logits[routes[rank - 1].expert]; --rank) {
      if (rank < routes.size()) routes[rank] = routes[rank - 1];
    }
    if (rank < routes.size()) routes[rank].expert = static_cast<int>(expert);
  }
  float total = 0;
  for (Route& route : routes) {
    route.weight = std::exp(logits[route.expert] - logits[routes.front().expert]);
    total += route.weight;
  }
  for (Route& route : routes) route.weight /= total;
}

void group_by_expert(std::span<Route> routes, int experts, std::vector<int>& ends) {
  ends.assign(experts, 0);
  for (const Route& route : routes) ++ends[route.expert];
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), 0);
  for (Route& route : routes) route.place = ends[route.expert]++;
}

}  // namespace treadle::cpu
