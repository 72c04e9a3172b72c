#include "schedule/speculator.h"

#include <algorithm>
#include <numeric>

#include "schedule/sequence.h"

namespace treadle {
namespace {

/// What the device loses, as a share of a step, if the host waits for a result before it plans.
constexpr float kStallCost = 0.05F;
/// At this price a forecast would hardly ever pay, so none is made.
constexpr float kHighestPrice = 0.9F;

int draft_limit(const Sequence& sequence) {
  // The last token of all is the one drawn after the drafts.
  return std::min(sequence.limit - sequence.planned - 2, kMaxDrafts);
}

}  // namespace

float draft_price(float verify_cost, int rows) {
  const auto count = static_cast<float>(rows);
  return verify_cost * count / (1 + verify_cost * (count - 1));
}

DraftChoice choose_drafts(const Forecast& forecast, float price, int limit) {
  DraftChoice best;
  float chance = 1;
  float tokens = 1;
  float time = 1;
  for (int count = 1; count <= limit; ++count) {
    chance *= forecast[count - 1];
    tokens += chance;
    time += price;
    if (tokens / time <= best.speedup) break;
    best = {count, tokens / time};
  }
  return best;
}

std::span<Draft> Speculator::choose(std::span<const Sequence* const> sequences) {
  const int rows = static_cast<int>(sequences.size());
  if (drafters_.empty() || rows == 0) return {};
  const float price = draft_price(verify_cost_, rows);
  if (price >= kHighestPrice) return {};

  drafts_.assign(rows, {});
  speedups_.assign(rows, 1);
  forecasts_.resize(rows);
  for (Drafter* drafter : drafters_) {
    drafter->forecast(sequences, forecasts_);
    const float full_price = price + drafter->cost();
    for (int i = 0; i < rows; ++i) {
      const DraftChoice choice =
          choose_drafts(forecasts_[i], full_price, draft_limit(*sequences[i]));
      if (choice.speedup <= speedups_[i]) continue;
      speedups_[i] = choice.speedup;
      drafts_[i] = {.sequence = sequences[i], .drafter = drafter, .count = choice.count};
    }
  }
  const float speedup = std::reduce(speedups_.begin(), speedups_.end()) / static_cast<float>(rows);
  return speedup > 1 + kStallCost ? std::span(drafts_) : std::span<Draft>();
}

const float* Speculator::make(std::span<Draft> drafts) {
  const float* distributions = nullptr;
  for (Drafter* drafter : drafters_) {
    share_.clear();
    for (Draft& draft : drafts) {
      if (draft.drafter == drafter && draft.count > 0) share_.push_back(&draft);
    }
    if (share_.empty()) continue;
    if (const float* made = drafter->draft(share_)) distributions = made;
  }
  return distributions;
}

void Speculator::forget(const Sequence& sequence) {
  for (Drafter* drafter : drafters_) drafter->forget(sequence);
}

}  // namespace treadle
