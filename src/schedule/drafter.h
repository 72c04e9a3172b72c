#pragma once

#include <array>
#include <span>

#include "exec/step.h"

namespace treadle {

class Drafter;
struct Sequence;

/// For each next draft, the chance that it is kept if those before it are.
using Forecast = std::array<float, kMaxDrafts>;

/// A running estimate of how often guesses are right: a prior, outweighed by recent outcomes.
class HitRate {
 public:
  explicit HitRate(float prior) : prior_(prior) {}

  float value() const { return (hits_ + kPriorWeight * prior_) / (trials_ + kPriorWeight); }
  void record(bool hit) {
    fade(1.0F / 32);
    hits_ += hit ? 1 : 0;
    trials_ += 1;
  }
  /// Forgets this share of the outcomes.
  void fade(float share) {
    hits_ *= 1 - share;
    trials_ *= 1 - share;
  }

 private:
  static constexpr float kPriorWeight = 4;

  float prior_;
  float hits_ = 0;
  float trials_ = 0;
};

/// Guesses at the tokens that follow a sequence's last.
struct Draft {
  const Sequence* sequence = nullptr;
  Drafter* drafter = nullptr;
  int count = 0;  ///< The scheduler asks for this many. The drafter may give fewer.
  std::array<TokenId, kMaxDrafts> tokens{};
  int distribution = -1;  ///< As `Row::draft_distribution`.
};

/// A source of drafts. The scheduler decides how many are worth verifying.
class Drafter {
 public:
  virtual ~Drafter() = default;

  /// The time that one draft takes to make, as a share of a step that decodes one token.
  virtual float cost() const { return 0; }
  /// Fills in a forecast for each decoding sequence. Called before every step, so it must be cheap.
  virtual void forecast(std::span<const Sequence* const> sequences,
                        std::span<Forecast> forecasts) = 0;
  /// Makes the drafts just forecast. No step is in flight. Returns the distributions that they
  /// index, or null. Only one of a scheduler's drafters may have any.
  virtual const float* draft(std::span<Draft* const> drafts) = 0;
  /// Reports how many of the sequence's last drafts were kept.
  virtual void verified(const Sequence& /*sequence*/, int /*drafted*/, int /*kept*/) {}
  /// The sequence has finished or been preempted.
  virtual void forget(const Sequence& sequence) = 0;
};

}  // namespace treadle
