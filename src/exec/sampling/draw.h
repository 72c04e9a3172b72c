#pragma once

#include "exec/sampling/maths.h"

/// Filtering and drawing, for every back end. A row is read in full once, to summarise its tiles.
/// After that only the tiles that can matter are read again, and the vocabulary is never sorted.
///
/// A back end supplies a `Row`. It has a set of tokens in play, at first all of them, and:
///
///   weigher()              relative to the best score
///   best_score(), total()  of the whole row
///   best()                 the highest key
///   under_best(n)          a key with at least n tokens from it up, or kNoKey; reads no score
///   list(low, high)        counts the keys in [low, high); sorts them if at most kListSize
///   listed(i)              the i-th highest of those
///   listed_mass(n)         of the n highest of those
///   race_listed(n, noise)  draws one of the n highest of those
///   keep(low)              puts in play the tokens from `low` up, and returns their extent
///   bound(low)             at least the extent of those in play from `low` up; reads no score
///   race(noise)            draws one of the tokens in play: first a tile, then a token of that
namespace treadle::sampling {

/// Up to this many of the best tokens are found quickest by listing them.
inline constexpr int kFewTokens = 256;
inline constexpr int kListSize = 2 * kFewTokens;

/// Whether a draw may well have to read much of its row again.
TREADLE_HOST_DEVICE bool may_sweep(const Policy& policy) {
  const bool limited = policy.top_p < 1 || policy.top_k != kAnyCount;
  return limited && !policy.greedy && policy.top_k > kFewTokens;
}

template <class Row>
TREADLE_HOST_DEVICE bool is_usable(const Row& row) {
  return row.total() > 0 && row.total() < kInfinity;
}

template <class Row>
TREADLE_HOST_DEVICE Key min_p_cutoff(const Row& row, const Policy& policy) {
  const Weigher weigher = row.weigher();
  if (policy.min_p == 0) return weigher.lowest();
  const float score = weigher.probabilities
                          ? row.best_score() * policy.min_p
                          : row.best_score() + log2f(policy.min_p) / weigher.scale;
  return higher(make_key(score, kLastId), weigher.lowest());
}

/// Above zero, so that the best token is always kept.
TREADLE_HOST_DEVICE float top_p_limit(const Policy& policy, float mass) {
  return policy.top_p < 1 ? fmaxf(policy.top_p * mass, kSmallest) : kInfinity;
}

/// How many of the first `size` listed tokens it takes to reach `mass`, or `size` + 1.
template <class Row>
TREADLE_HOST_DEVICE int listed_to_reach(const Row& row, int size, float mass) {
  int enough = size + 1;
  for (int too_few = 0; enough - too_few > 1;) {
    const int middle = (too_few + enough) / 2;
    (row.listed_mass(middle) >= mass ? enough : too_few) = middle;
  }
  return enough;
}

/// The keys in [low, high), and the extent of those above.
struct Range {
  Key low;
  Key high;
  Extent ahead;
};

/// Bisects for a range of few tokens in which the best tokens reach `limit`. It is empty if those
/// from `low` up never do. This is the slow way, for many tokens or many ties.
template <class Row>
TREADLE_HOST_DEVICE Range bracket(Row& row, Key low, const Extent& limit) {
  Range range{low, make_key(row.best_score(), 0) + 1, {}};
  int from_low = kAnyCount;
  for (Key middle = low; from_low - range.ahead.count > kFewTokens && range.low < range.high;
       middle = range.low + (range.high - range.low) / 2) {
    const Extent extent = row.keep(middle);
    if (extent.reaches(limit)) {
      range.low = middle;
      from_low = extent.count;
    } else {
      range = {range.low, middle, extent};
    }
  }
  return range;
}

/// Lists at least the `count` best tokens from `low` up, for a count of few. Returns `count`, or
/// less if there are no more. Leaves any set in play.
template <class Row>
TREADLE_HOST_DEVICE int list_best(Row& row, Key low, int count) {
  for (low = higher(low, row.under_best(count));; low = bracket(row, low, {count, kInfinity}).low) {
    const int size = row.list(low, kAboveAll);
    if (size <= kListSize) return size < count ? size : count;
  }
}

/// The key at which the best tokens reach `limit`, or `low` if those from `low` up never do. The
/// limit is on the count or on the mass, not on both. Leaves any set in play.
template <class Row>
TREADLE_HOST_DEVICE Key find_cutoff(Row& row, Key low, const Extent& limit) {
  const auto needed = [&](int size, const Extent& ahead) {
    return limit.count != kAnyCount ? limit.count - ahead.count
                                    : listed_to_reach(row, size, limit.mass - ahead.mass);
  };
  const int likely = limit.count <= kFewTokens ? limit.count : kFewTokens / 4;
  int size = list_best(row, low, likely);
  if (const int count = needed(size, {}); count <= size) return row.listed(count - 1);
  if (size < likely) return low;

  const Range range = bracket(row, low, limit);
  size = row.list(range.low, range.high);
  const int count = needed(size, range.ahead);
  return count <= size ? row.listed(count - 1) : range.low;
}

/// The lowest key that the policy keeps. Leaves any set in play.
template <class Row>
TREADLE_HOST_DEVICE Key policy_cutoff(Row& row, const Policy& policy) {
  if (policy.greedy) return row.best();
  Key low = min_p_cutoff(row, policy);
  if (policy.top_k != kAnyCount) low = find_cutoff(row, low, {policy.top_k, kInfinity});
  if (policy.top_p >= 1) return low;
  const bool whole = policy.joint || low == row.weigher().lowest();
  const float mass = whole ? row.total() : row.keep(low).mass;
  return find_cutoff(row, low, {kAnyCount, top_p_limit(policy, mass)});
}

/// With a small top-k, every filter is a prefix of the list.
template <class Row>
TREADLE_HOST_DEVICE Key draw_from_few(Row& row, const Policy& policy, const Noise& noise) {
  const int size = list_best(row, min_p_cutoff(row, policy), policy.top_k);
  const float limit = top_p_limit(policy, policy.joint ? row.total() : row.listed_mass(size));
  const int kept = policy.top_p < 1 ? listed_to_reach(row, size - 1, limit) : size;
  return row.race_listed(kept, noise.of(Purpose::draw));
}

/// Finds no cutoff if it can help it. A candidate is drawn from more than is kept, and it stands if
/// the tokens ahead of it are within the limits, which the tile summaries alone often prove. If
/// they are not, every kept token is among them, and the next candidate comes from there.
template <class Row>
TREADLE_HOST_DEVICE Key draw_by_rejection(Row& row, const Policy& policy, const Noise& noise) {
  Key low = min_p_cutoff(row, policy);
  Extent limit{policy.top_k, top_p_limit(policy, row.total())};
  if (policy.top_p < 1 && !policy.joint && (policy.min_p > 0 || policy.top_k != kAnyCount)) {
    if (policy.top_k != kAnyCount) low = find_cutoff(row, low, {policy.top_k, kInfinity});
    limit = {kAnyCount, top_p_limit(policy, row.keep(low).mass)};
  }

  for (uint32_t round = 0;; ++round) {
    const Key candidate = row.race(noise.of(Purpose::draw, round));
    const bool eligible = candidate >= low;
    if (eligible) {
      if (limit.count == kAnyCount && limit.mass == kInfinity) return candidate;
      Extent most = row.bound(candidate);
      most.mass -= row.weigher()(score_of(candidate));
      if (!most.reaches(limit)) return candidate;
    }
    const Extent ahead = row.keep(eligible ? candidate + 1 : low);
    if (eligible && !ahead.reaches(limit)) return candidate;
  }
}

/// Draws from what the policy keeps of a usable row, all of whose tokens must be in play.
template <class Row>
TREADLE_HOST_DEVICE Key draw(Row& row, const Policy& policy, const Noise& noise) {
  if (policy.greedy) return row.best();
  if (policy.top_k <= kFewTokens) return draw_from_few(row, policy, noise);
  return draw_by_rejection(row, policy, noise);
}

}  // namespace treadle::sampling
