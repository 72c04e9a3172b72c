#pragma once

#include <span>
#include <utility>
#include <vector>

#include "schedule/drafter.h"

namespace treadle {

/// How many drafts to verify, and by what factor that should speed a sequence up.
struct DraftChoice {
  int count = 0;
  float speedup = 1;
};

/// The price of verifying one draft, in decoded tokens, in a step that decodes `rows` sequences. It
/// nears 1 as the batch grows, because the fixed cost of the step is then already shared.
float draft_price(float verify_cost, int rows);

/// The count, up to `limit`, that gives the most tokens for the time spent.
DraftChoice choose_drafts(const Forecast& forecast, float price, int limit);

/// Decides, for each sequence in a step, which drafter drafts for it and how far.
class Speculator {
 public:
  /// `verify_cost` is what one more token adds to a step that decodes one, as a share of that step.
  Speculator(std::vector<Drafter*> drafters, float verify_cost)
      : drafters_(std::move(drafters)), verify_cost_(verify_cost) {}

  /// One entry for each sequence; or none, if drafts would not pay for the wait that they need.
  std::span<Draft> choose(std::span<const Sequence* const> sequences);
  /// Has the chosen drafts made, once the caller has cut them to fit its step. Returns
  /// `Step::draft_distributions`.
  const float* make(std::span<Draft> drafts);
  /// The sequence has finished or been preempted.
  void forget(const Sequence& sequence);

 private:
  std::vector<Drafter*> drafters_;
  float verify_cost_;

  // Scratch, kept so that its memory is reused.
  std::vector<Draft> drafts_;
  std::vector<float> speedups_;
  std::vector<Forecast> forecasts_;
  std::vector<Draft*> share_;
};

}  // namespace treadle
