#include "backend/cpu/sampling/calls.h"

#include <algorithm>
#include <functional>

#include "backend/cpu/sampling/score_row.h"
#include "exec/sampling/calls.h"

namespace treadle::cpu {
namespace {

using namespace sampling;

std::span<const float> row_scores(const SampleCall& call, int row, std::span<float> scratch) {
  const auto of_row = [&](auto all) { return all.subspan(row * scratch.size(), scratch.size()); };
  if (!call.logits.empty()) return of_row(call.logits);
  if (!call.probabilities.empty()) return of_row(call.probabilities);
  std::ranges::transform(of_row(call.bf16_logits), scratch.begin(),
                         [](Bf16 logit) { return static_cast<float>(logit); });
  return scratch;
}

std::span<const float> residual_scores(const ChainLink& link, std::span<float> scratch) {
  const std::span target(link.target, scratch.size());
  if (link.draft == nullptr) return target;
  std::transform(target.begin(), target.end(), link.draft, scratch.begin(), std::minus());
  return scratch;
}

}  // namespace

size_t sampling_workspace_bytes(int vocabulary) { return vocabulary * sizeof(float); }

void sample(const SampleCall& call, int vocabulary, void* workspace) {
  const std::span scratch(static_cast<float*>(workspace), vocabulary);
  for (int i = 0; i < std::ssize(call.ids); ++i) {
    const Policy policy = row_policy(call, i);
    ScoreRow row(row_scores(call, i, scratch), vocabulary, policy.weigher);
    store_draw(call, i, is_usable(row) ? draw(row, policy, row_noise(call.seeding, i)) : kNoKey);
  }
}

void verify(const VerifyCall& call, int vocabulary, void* workspace) {
  const std::span scratch(static_cast<float*>(workspace), vocabulary);
  for (int i = 0; i < std::ssize(call.emitted); ++i) {
    uint32_t passed = 0;
    for (int draft = 0; draft < call.drafts; ++draft) {
      if (passes(call, vocabulary, i, draft)) passed |= 1U << draft;
    }
    const int emitted = std::countr_one(passed);
    const ChainLink link = chain_link(call, vocabulary, i, emitted);
    const ScoreRow row(residual_scores(link, scratch), vocabulary, {.probabilities = true});
    store_chain(call, i, emitted, std::popcount(passed),
                draw_last(row, link, row_noise(call.seeding, i, emitted)));
  }
}

}  // namespace treadle::cpu
