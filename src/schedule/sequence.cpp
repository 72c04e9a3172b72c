#include "schedule/sequence.h"

#include <algorithm>
#include <utility>

namespace treadle {
namespace {

Logprobs logprobs_at(const StepResult& result, int output, int top_count) {
  Logprobs entry{.logprob = result.logprobs[output]};
  if (top_count > 0) {
    const auto top = result.top.subspan(output * kMaxTopLogprobs, top_count);
    entry.top.assign(top.begin(), top.end());
  }
  return entry;
}

}  // namespace

Sequence::Sequence(RequestId id, std::shared_ptr<const RequestGroup> shared_request, int choice,
                   std::shared_ptr<GroupState> group, uint64_t seed, int context)
    : id(id),
      request(std::move(shared_request)),
      choice(choice),
      group(std::move(group)),
      prompt_length(static_cast<int>(request->get_prompt(choice).size())),
      limit(request->max_tokens ? prompt_length + *request->max_tokens : context),
      seeded(request->sampling.seed.has_value()),
      scores_prompt(request->prompt_logprobs && choice % request->n == 0) {
  // A prompt's first choice has the seed itself, and no other has a seed that people would pick.
  constexpr uint64_t kSeedStride = 0x9e3779b97f4a7c15;
  sampling.seed = seeded ? *request->sampling.seed + kSeedStride * (choice % request->n)
                         : seed + kSeedStride * choice;
}

void Sequence::copy_request() {
  tokens.assign_range(request->get_prompt(choice));
  const auto seed = sampling.seed;
  sampling = request->sampling;
  sampling.seed = seed;
  sampling.logit_bias.append_range(request->model_logit_bias);
  sampling.stop_tokens.append_range(request->end_tokens);
  std::ranges::sort(sampling.stop_tokens);
}

std::optional<Update> Sequence::absorb(const Row& row, const RowResult& outcome,
                                       const StepResult& result) {
  Update update{.cached_tokens = *cached_tokens};
  if (outcome.failed || mask_failure) {
    failed = true;
    update = mask_failure.value_or(get_failure(
        Error("no token could be drawn: the logits held NaN, or every token was masked")));
    update.cached_tokens = *cached_tokens;
    return update;
  }
  if (mask_deferred) return std::nullopt;

  const int top_count = sampling.logprobs.value_or(0);
  const int scored_outputs = row.scores ? row.count - (row.samples ? 1 : 0) : 0;
  // After a preemption, the row may go over positions that have been scored already.
  for (int i = scored() - row.start; i < scored_outputs; ++i) {
    prompt_logprobs.push_back(logprobs_at(result, outcome.first_output + i, top_count));
  }
  if (!row.samples) return std::nullopt;

  scores_prompt = false;
  update.prompt_logprobs = std::exchange(prompt_logprobs, {});
  for (int i = scored_outputs; i < outcome.count && length() < limit && !update.finish; ++i) {
    const int output = outcome.first_output + i;
    const TokenId token = result.tokens[output];
    tokens.push_back(token);
    update.tokens.push_back(token);
    if (sampling.logprobs) update.logprobs.push_back(logprobs_at(result, output, top_count));
    if (std::ranges::binary_search(sampling.stop_tokens, token)) update.finish = FinishReason::stop;
  }
  if (!update.finish && length() == limit) update.finish = FinishReason::length;
  return update;
}

}  // namespace treadle
