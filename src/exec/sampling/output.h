#pragma once

#include "base/integers.h"
#include "exec/output_inputs.h"
#include "exec/sampling/draw.h"
#include "exec/step.h"

/// What one output of a step means, for every back end's output stage.
namespace treadle::sampling {

/// What a slot remembers of one token id: how often it was generated, and two flags.
using Mark = uint16_t;
inline constexpr Mark kInPrompt = 0x8000;
inline constexpr Mark kSpecial = 0x4000;
inline constexpr Mark kMaxCount = 0x3fff;

TREADLE_HOST_DEVICE int64_t mark_stride(int vocabulary) { return round_up(vocabulary, 8); }

TREADLE_HOST_DEVICE Mark counted(Mark mark) {
  return (mark & kMaxCount) == kMaxCount ? mark : mark + 1;
}

/// A token that has a bias, or that `min_tokens` holds back. A slot lists them by id.
struct SpecialToken {
  TokenId token = 0;
  float bias = 0;
  bool stops = false;
};
inline constexpr int kMaxSpecialTokens = kMaxLogitBiases + kMaxStopTokens;

/// Everything that the host knows about one output. Positions are not among that.
struct OutputJob {
  Policy policy;
  uint64_t seed = 0;
  int slot = 0;
  TokenId successor = kNoToken;  ///< The token to score, if the output does not draw one.
  int top_logprobs = -1;         ///< -1 if no log-probability at all is wanted.

  int drafts = 0;  ///< Of the row.
  int index = 0;   ///< Among the row's 1 + `drafts` draws.
  TokenId draft_tokens[kMaxDrafts] = {};

  int mask = -1;
  int keep_distribution = -1;
  int draft_distribution = -1;

  bool marked = false;  ///< The slot's marks are in use. The fields below matter only then.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float repetition_penalty = 1;
  int special_tokens = 0;
  int stops_from = 0;  ///< The first position at which a stop token may be drawn.

  TREADLE_HOST_DEVICE bool draws() const { return successor == kNoToken; }
  TREADLE_HOST_DEVICE bool has_processors() const { return marked || mask >= 0; }
  TREADLE_HOST_DEVICE bool uses_distributions() const {
    return keep_distribution >= 0 || draft_distribution >= 0;
  }
};

/// An output stage's arrays, in the memory of its back end.
struct OutputArrays {
  OutputInputs inputs{};
  int vocabulary = 0;
  int token_count = 0;
  Mark* marks = nullptr;             ///< [slots, mark_stride(vocabulary)]
  SpecialToken* specials = nullptr;  ///< [slots, kMaxSpecialTokens]
  const uint32_t* masks = nullptr;
  float* distributions = nullptr;

  TREADLE_HOST_DEVICE const float* logits(int output) const {
    return inputs.logits + int64_t{output} * inputs.logits_stride;
  }
  TREADLE_HOST_DEVICE Mark* marks_of(int slot) const {
    return marks + slot * mark_stride(vocabulary);
  }
  TREADLE_HOST_DEVICE SpecialToken* specials_of(int slot) const {
    return specials + int64_t{slot} * kMaxSpecialTokens;
  }
  TREADLE_HOST_DEVICE const uint32_t* mask_of(const OutputJob& job) const {
    return masks + int64_t{job.mask} * ceil_div(vocabulary, 32);
  }
  /// Of the token that the job draws. Holds until the job's row is committed.
  TREADLE_HOST_DEVICE int position(const OutputJob& job) const {
    return inputs.cursors[job.slot].position - job.drafts + job.index;
  }
};

/// The drafts ahead of an output count as generated: it matters only if they all are kept.
TREADLE_HOST_DEVICE Mark with_drafts(Mark mark, TokenId token, const OutputJob& job) {
  for (int i = 0; i < job.index; ++i) {
    if (job.draft_tokens[i] == token) mark = counted(mark);
  }
  return mark;
}

/// Applies bias, `min_tokens` and penalties to a token that has a mark.
TREADLE_HOST_DEVICE float adjust(float logit, TokenId token, Mark mark, const OutputJob& job,
                                 const SpecialToken* specials, int position) {
  if ((mark & kSpecial) != 0) {
    for (int size = job.special_tokens; size > 1; size -= size / 2) {
      if (specials[size / 2].token <= token) specials += size / 2;
    }
    logit += specials->stops && position < job.stops_from ? -kInfinity : specials->bias;
  }
  if ((mark & ~kSpecial) != 0) {
    logit = logit > 0 ? logit / job.repetition_penalty : logit * job.repetition_penalty;
  }
  const int count = mark & kMaxCount;
  return count > 0 ? logit - job.frequency_penalty * count - job.presence_penalty : logit;
}

/// `word` is the mask's word for the token. NaN stays, so that no mask hides a broken row.
TREADLE_HOST_DEVICE float masked(float logit, TokenId token, uint32_t word) {
  return (word >> (token & 31) & 1) != 0 ? logit : logit - kInfinity;
}

/// The token of an output that draws, or kNoToken if the row is unusable. An output that verifies a
/// draft gives that draft exactly when it keeps it. Beyond what draw.h asks, a `Row` has:
///
///   score(id)
///   store(low, mass, out, size)             writes weight / mass from `low` up, and 0 elsewhere
///   race_residual(low, mass, draft, noise)  draws from that less `draft`; kNoKey if nothing is
///   left
template <class Row>
TREADLE_HOST_DEVICE TokenId decide(Row& row, const OutputJob& job, const OutputArrays& arrays,
                                   const float* draft_distributions, const Noise& noise) {
  if (!is_usable(row)) return kNoToken;
  const bool chains = job.draft_distribution >= 0;
  const TokenId token = chains ? job.draft_tokens[job.index] : id_of(draw(row, job.policy, noise));
  if (!job.uses_distributions()) return token;

  const Key low = policy_cutoff(row, job.policy);
  const float mass = low == row.weigher().lowest() ? row.total() : row.keep(low).mass;
  if (job.keep_distribution >= 0) {
    float* out = arrays.distributions + int64_t{job.keep_distribution} * arrays.vocabulary;
    row.store(low, mass, out, arrays.vocabulary);
  }
  if (!chains) return token;

  const float* draft = draft_distributions + int64_t{job.draft_distribution} * arrays.vocabulary;
  const float score = token < arrays.token_count ? row.score(token) : -kInfinity;
  const float target = make_key(score, token) >= low ? row.weigher()(score) / mass : 0;
  if (accepts(target, draft[token], noise)) return token;
  const Key drawn = row.race_residual(low, mass, draft, noise.of(Purpose::residual));
  if (drawn != kNoKey) return id_of(drawn);
  return target > 0 ? token : kNoToken;  // The two differ by rounding alone, or the draft is NaN.
}

/// How many of a row's drafts its draws keep.
TREADLE_HOST_DEVICE int kept_drafts(const OutputJob& job, const volatile TokenId* drawn) {
  int kept = 0;
  while (kept < job.drafts && drawn[kept] == job.draft_tokens[kept]) ++kept;
  return kept;
}

/// Advances the cursor and the marks of a row that emits `kept` drafts and then `last`. `job` is
/// any of its draws, and `position` is that job's.
TREADLE_HOST_DEVICE void commit(const OutputJob& job, int position, int kept, TokenId last,
                                const OutputArrays& arrays) {
  if (last == kNoToken) last = 0;
  arrays.inputs.cursors[job.slot] = {position - job.index + kept, last};
  if (!job.marked) return;
  Mark* marks = arrays.marks_of(job.slot);
  for (int i = 0; i < kept; ++i) marks[job.draft_tokens[i]] = counted(marks[job.draft_tokens[i]]);
  marks[last] = counted(marks[last]);
}

/// Log-probabilities of a row of the model's own logits, weighed at temperature 1.
class LogSoftmax {
 public:
  template <class Row>
  TREADLE_HOST_DEVICE explicit LogSoftmax(const Row& row)
      : best_(row.best_score()), log_total_(is_usable(row) ? logf(row.total()) : NAN) {}

  TREADLE_HOST_DEVICE float operator()(float logit) const { return logit - best_ - log_total_; }

 private:
  float best_;
  float log_total_;
};

/// Lists the `count` best tokens, or as many as have any probability, and returns how many.
template <class Row>
TREADLE_HOST_DEVICE int list_top(Row& row, int count) {
  if (count == 0 || !is_usable(row)) return 0;
  return list_best(row, row.weigher().lowest(), count);
}

template <class Row>
TREADLE_HOST_DEVICE TokenLogprob top_entry(const Row& row, int listed, int i) {
  if (i >= listed) return {0, -kInfinity};
  return {static_cast<TokenId>(id_of(row.listed(i))), LogSoftmax(row)(score_of(row.listed(i)))};
}

}  // namespace treadle::sampling
