#pragma once

#include "exec/sampling/draw.h"
#include "treadle/sampling.h"

/// What the public calls mean for one row, for every back end.
namespace treadle::sampling {

/// Element `row` of an optional array. Spans are read through `data()`, which CUDA can also do.
template <class T>
TREADLE_HOST_DEVICE T element_or(std::span<const T> array, int row, T fallback) {
  return array.empty() ? fallback : array.data()[row];
}

template <class T>
TREADLE_HOST_DEVICE void store_if_wanted(std::span<T> array, int row, int value) {
  if (!array.empty()) array.data()[row] = value;
}

TREADLE_HOST_DEVICE Noise row_noise(const Seeding& seeding, int row, int position = 0) {
  return {element_or(seeding.seeds, row, seeding.seed ^ Noise::mix(row)),
          seeding.offset + element_or(seeding.offsets, row, uint64_t{0}) + position};
}

TREADLE_HOST_DEVICE Policy row_policy(const SampleCall& call, int row) {
  Policy policy =
      make_policy(element_or(call.temperature, row, 1.F), element_or(call.top_k, row, 0),
                  element_or(call.top_p, row, 1.F), element_or(call.min_p, row, 0.F));
  policy.weigher.probabilities = !call.probabilities.empty();
  policy.joint = call.joint;
  return policy;
}

TREADLE_HOST_DEVICE void store_draw(const SampleCall& call, int row, Key drawn) {
  call.ids.data()[row] = drawn == kNoKey ? 0 : id_of(drawn);
  store_if_wanted(call.valid, row, drawn != kNoKey);
}

/// One position of a row that is being verified.
struct ChainLink {
  const float* target = nullptr;  ///< [vocabulary]
  const float* draft = nullptr;   ///< [vocabulary], or null if there is no draft here.
  TokenId token = kNoToken;
};

TREADLE_HOST_DEVICE ChainLink chain_link(const VerifyCall& call, int vocabulary, int row, int i) {
  const int64_t draft = int64_t{row} * call.drafts + i;
  const float* target = call.target_probabilities.data() + (draft + row) * vocabulary;
  const TokenId token = i < call.drafts ? call.draft_ids.data()[draft] : kNoToken;
  if (token < 0 || token >= vocabulary) return {target};
  return {target, call.draft_probabilities.data() + draft * vocabulary, token};
}

TREADLE_HOST_DEVICE bool passes(const VerifyCall& call, int vocabulary, int row, int i) {
  const ChainLink link = chain_link(call, vocabulary, row, i);
  return link.draft != nullptr &&
         accepts(link.target[link.token], link.draft[link.token], row_noise(call.seeding, row, i));
}

/// Draws at the link that ends the chain. `residual` holds max(target - draft, 0).
template <class Row>
TREADLE_HOST_DEVICE TokenId draw_last(Row& residual, const ChainLink& link, const Noise& noise) {
  if (is_usable(residual)) {
    const Purpose purpose = link.draft != nullptr ? Purpose::residual : Purpose::draw;
    return id_of(residual.race(noise.of(purpose)));
  }
  // With nothing left over, the two rows differ by rounding alone and the draft is a fair draw.
  const bool fair = residual.total() == 0 && link.draft != nullptr && link.target[link.token] > 0;
  return fair ? link.token : kNoToken;
}

TREADLE_HOST_DEVICE void store_chain(const VerifyCall& call, int row, int emitted, int accepted,
                                     TokenId last) {
  const TokenId* drafts = call.draft_ids.data() + int64_t{row} * call.drafts;
  TokenId* ids = call.ids.data() + int64_t{row} * (call.drafts + 1);
  for (int i = 0; i <= call.drafts; ++i) ids[i] = i < emitted ? drafts[i] : kNoToken;
  ids[emitted] = last == kNoToken ? 0 : last;
  call.emitted.data()[row] = emitted;
  store_if_wanted(call.accepted, row, accepted);
  store_if_wanted(call.valid, row, last != kNoToken);
}

}  // namespace treadle::sampling
