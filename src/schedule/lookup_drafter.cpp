#include "schedule/lookup_drafter.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "schedule/sequence.h"

namespace treadle {
namespace {

constexpr int kLongestGram = 4;                // Those of 1, 2 and 4 tokens are indexed.
constexpr int kLongMatch = 16;                 // Matches this long are all trusted alike.
constexpr int kRecent = 2 * (kMaxDrafts + 1);  // More than a sequence gains between forecasts.
constexpr int kBacklogPerStep = 4096;          // Tokens, over all sequences.

int length_class(int length) {
  if (length < 4) return length - 1;
  return std::bit_width(static_cast<unsigned>(std::min(length, kLongMatch)));
}

/// How many tokens before `source` equal those at the end.
int match_length(std::span<const TokenId> tokens, int source) {
  const int most = std::min(source, kLongMatch);
  int length = 0;
  while (length < most && tokens[source - 1 - length] == tokens.rbegin()[length]) ++length;
  return length;
}

}  // namespace

int RepeatFinder::read(std::span<const TokenId> tokens, int budget) {
  const int length = static_cast<int>(tokens.size());
  if (budget > 0 && table_.size() < 4 * tokens.size()) {
    table_.assign(std::bit_ceil(5 * tokens.size()), 0);
    read_ = length_ = 0;
  }
  const int first = read_;
  if (length - read_ > kRecent) {
    length_ = 0;
    const int end = std::min(length - kRecent, read_ + budget);
    while (read_ < end) index(tokens.first(++read_), false);
  }
  if (length - read_ <= kRecent && !table_.empty()) {
    while (read_ < length) {
      if (length_ > 0) observe(tokens[source_], tokens[read_]);
      index(tokens.first(++read_), true);
    }
  }
  return read_ - first;
}

void RepeatFinder::observe(TokenId predicted, TokenId actual) {
  rates_[length_class(length_)].record(predicted == actual);
  length_ = predicted == actual ? length_ + 1 : 0;
  ++source_;
}

void RepeatFinder::index(std::span<const TokenId> tokens, bool match) {
  const int end = static_cast<int>(tokens.size());
  uint64_t hash = 0;
  for (int gram = 1; gram <= std::min(end, kLongestGram); ++gram) {
    hash = (hash + tokens[end - gram] + 1) * 0x9e3779b97f4a7c15;
    if (!std::has_single_bit(static_cast<unsigned>(gram))) continue;
    const int source = std::exchange(table_[hash >> 32 & (table_.size() - 1)], end);
    if (!match || length_ >= kLongMatch || source == end) continue;
    if (const int length = match_length(tokens, source); length > length_) {
      source_ = source;
      length_ = length;
    }
  }
}

Forecast RepeatFinder::forecast() const {
  Forecast forecast{};
  for (int i = 0; length_ > 0 && i < kMaxDrafts; ++i) {
    forecast[i] = rates_[length_class(length_ + i)].value();
  }
  return forecast;
}

void RepeatFinder::guess(std::span<const TokenId> tokens, std::span<TokenId> guesses) const {
  // A match close to the end means a loop, so the guesses go round it.
  const auto following = tokens.subspan(source_);
  for (size_t i = 0; i < guesses.size(); ++i) guesses[i] = following[i % following.size()];
}

void LookupDrafter::forecast(std::span<const Sequence* const> sequences,
                             std::span<Forecast> forecasts) {
  int budget = kBacklogPerStep;
  for (size_t i = 0; i < sequences.size(); ++i) {
    RepeatFinder& finder = finders_[sequences[i]->id];
    budget = std::max(budget - finder.read(sequences[i]->tokens, budget), 0);
    forecasts[i] = finder.forecast();
  }
}

const float* LookupDrafter::draft(std::span<Draft* const> drafts) {
  for (Draft* draft : drafts) {
    finders_.at(draft->sequence->id)
        .guess(draft->sequence->tokens, std::span(draft->tokens).first(draft->count));
  }
  return nullptr;
}

void LookupDrafter::forget(const Sequence& sequence) { finders_.erase(sequence.id); }

}  // namespace treadle
