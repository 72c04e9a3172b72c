#pragma once

#include <gtest/gtest.h>

#include <limits>
#include <span>
#include <string>
#include <vector>

#include "treadle/types.h"

namespace treadle {

inline constexpr float kMasked = -std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Filters {
  float temperature = 1;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  bool joint = false;

  std::string name() const;
};

enum class Shape { normal, peaked, ties, rising, flat, one_hot };

std::vector<float> make_logits(Shape shape, int vocabulary, uint64_t seed);

/// The exact distributions of one row, by sorting it, in double precision.
class Reference {
 public:
  explicit Reference(std::span<const float> logits);

  /// Best first.
  const std::vector<TokenId>& order() const { return order_; }
  std::vector<double> distribution(const Filters& filters = {}) const;

  std::vector<float> probabilities() const;
  static Reference of_probabilities(std::span<const float> probabilities);

  /// No draw is impossible, and Pearson's chi-square test passes with the tokens grouped by rank,
  /// by id and by place in a run of 256 ids. Each test fails a true sample once in a million.
  testing::AssertionResult fits(std::span<const TokenId> draws, const Filters& filters = {}) const;

 private:
  explicit Reference(std::vector<double> logits);

  std::vector<double> logits_;
  std::vector<TokenId> order_;
};

template <class T>
std::vector<T> repeated(const std::vector<T>& values, int times) {
  std::vector<T> all;
  for (int i = 0; i < times; ++i) all.insert(all.end(), values.begin(), values.end());
  return all;
}

}  // namespace treadle
