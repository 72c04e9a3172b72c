#pragma once

#include <array>
#include <span>
#include <unordered_map>
#include <vector>

#include "schedule/drafter.h"
#include "schedule/request.h"

namespace treadle {

/// Finds an earlier place in one sequence that ends as the sequence now does, and learns how often
/// what came next there comes next again. It learns from every token, drafted or not.
class RepeatFinder {
 public:
  /// Reads the tokens that are new since the last call, but at most `budget` of a long backlog.
  /// Returns how many it read.
  int read(std::span<const TokenId> tokens, int budget);

  Forecast forecast() const;
  /// Fills `guesses` with what followed the match. There must be one: a forecast above zero.
  void guess(std::span<const TokenId> tokens, std::span<TokenId> guesses) const;

 private:
  void observe(TokenId predicted, TokenId actual);
  void index(std::span<const TokenId> tokens, bool match);

  /// By the hash of an n-gram, the position after its latest occurrence. A collision overwrites,
  /// and costs at most a guess.
  std::vector<int> table_;
  int read_ = 0;
  int source_ = 0;  ///< The position after the match.
  int length_ = 0;  ///< Of the match, or zero.
  /// The chance that a match goes on, by its length: 1, 2, 3, 4 to 7, 8 to 15, and more.
  std::array<HitRate, 6> rates_{HitRate(0.15F), HitRate(0.3F), HitRate(0.45F),
                                HitRate(0.6F),  HitRate(0.8F), HitRate(0.92F)};
};

/// Drafts from each sequence's own prompt and output.
class LookupDrafter final : public Drafter {
 public:
  void forecast(std::span<const Sequence* const> sequences, std::span<Forecast> forecasts) override;
  const float* draft(std::span<Draft* const> drafts) override;
  void forget(const Sequence& sequence) override;

 private:
  std::unordered_map<RequestId, RepeatFinder> finders_;
};

}  // namespace treadle
