#include "sampling/reference.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace treadle {
namespace {

constexpr int kPlaces = 256;

/// Wilson and Hilferty's approximation, at p = 1e-6.
double critical_value(int freedom) {
  const double variance = 2.0 / (9 * freedom);
  return freedom * std::pow(1 - variance + 4.75 * std::sqrt(variance), 3);
}

struct Cell {
  double expected = 0;
  double seen = 0;

  void add(const Cell& other) { *this = {expected + other.expected, seen + other.seen}; }
};

/// Merges neighbours until each cell expects `least` draws.
bool passes_chi_square(const std::vector<Cell>& cells, double least) {
  std::vector<Cell> merged(1);
  for (const Cell& cell : cells) {
    if (merged.back().expected >= least) merged.emplace_back();
    merged.back().add(cell);
  }
  if (merged.size() > 1 && merged.back().expected < least) {
    merged[merged.size() - 2].add(merged.back());
    merged.pop_back();
  }
  double statistic = 0;
  for (const auto& [expected, seen] : merged) statistic += std::pow(seen - expected, 2) / expected;
  return merged.size() == 1 || statistic < critical_value(merged.size() - 1);
}

}  // namespace

std::string Filters::name() const {
  return fmt::format("temperature {}, top_k {}, top_p {}, min_p {}, joint {}", temperature, top_k,
                     top_p, min_p, joint);
}

std::vector<float> make_logits(Shape shape, int vocabulary, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> logits(vocabulary, shape == Shape::one_hot ? kMasked : -2.5F);
  for (int id = 0; id < vocabulary; ++id) {
    if (shape == Shape::normal) logits[id] = 3 * normal(random);
    if (shape == Shape::peaked) logits[id] = 12 * normal(random) + 200;
    if (shape == Shape::ties) logits[id] = std::round(normal(random) - 1);  // Has both zeros.
    if (shape == Shape::rising) logits[id] = 8.F * id / vocabulary;
  }
  if (shape == Shape::one_hot) logits[random() % vocabulary] = -1000;
  return logits;
}

Reference::Reference(std::vector<double> logits)
    : logits_(std::move(logits)), order_(logits_.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, [&](TokenId a, TokenId b) { return logits_[a] > logits_[b]; });
}

Reference::Reference(std::span<const float> logits)
    : Reference(std::vector<double>(logits.begin(), logits.end())) {}

Reference Reference::of_probabilities(std::span<const float> probabilities) {
  std::vector<double> logits;
  for (const double probability : probabilities) logits.push_back(std::log(probability));
  return Reference(std::move(logits));
}

std::vector<double> Reference::distribution(const Filters& filters) const {
  std::vector<double> weights{1};  // By rank.
  for (size_t rank = 1; filters.temperature > 0 && rank < order_.size(); ++rank) {
    weights.push_back(std::exp((logits_[order_[rank]] - logits_[order_[0]]) / filters.temperature));
  }
  const auto total = [&] { return std::accumulate(weights.begin(), weights.end(), 0.0); };
  const double whole = total();
  std::erase_if(weights, [&](double weight) { return weight < filters.min_p; });
  if (filters.top_k > 0 && filters.top_k < std::ssize(weights)) weights.resize(filters.top_k);
  if (filters.top_p < 1) {
    const double limit = filters.top_p * (filters.joint ? whole : total());
    size_t kept = 1;
    for (double ahead = 1; kept < weights.size() && ahead < limit;) ahead += weights[kept++];
    weights.resize(kept);
  }
  std::vector<double> by_id(order_.size());
  const double left = total();
  for (size_t rank = 0; rank < weights.size(); ++rank) by_id[order_[rank]] = weights[rank] / left;
  return by_id;
}

std::vector<float> Reference::probabilities() const {
  const std::vector<double> exact = distribution();
  return {exact.begin(), exact.end()};
}

testing::AssertionResult Reference::fits(std::span<const TokenId> draws,
                                         const Filters& filters) const {
  std::vector<Cell> by_id;
  for (const double chance : distribution(filters)) by_id.push_back({chance * draws.size()});
  for (const TokenId id : draws) {
    if (id < 0 || id >= std::ssize(by_id) || by_id[id].expected == 0) {
      return testing::AssertionFailure() << "token " << id << " cannot be drawn";
    }
    ++by_id[id].seen;
  }
  std::vector<Cell> by_rank;
  std::vector<Cell> by_place(kPlaces);
  for (const TokenId id : order_) {
    by_rank.push_back(by_id[id]);
    by_place[id % kPlaces].add(by_id[id]);
  }
  const double least = std::max(20.0, draws.size() / 200.0);
  if (!passes_chi_square(by_rank, least)) return testing::AssertionFailure() << "misfit by rank";
  if (!passes_chi_square(by_id, least)) return testing::AssertionFailure() << "misfit by id";
  if (!passes_chi_square(by_place, least)) return testing::AssertionFailure() << "misfit by place";
  return testing::AssertionSuccess();
}

}  // namespace treadle
