#include "schedule/request.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "base/budget.h"
#include "base/error.h"
#include "exec/sampling/output.h"

namespace treadle {
namespace {

void validate_prompt(std::span<const TokenId> prompt, const RequestGroup& request,
                     const Layout& layout) {
  if (prompt.empty()) fail<InvalidArgument>("the prompt must have at least one token");

  const int64_t length = std::ssize(prompt);
  const int limit = context_limit(layout);
  const char* bound =
      limit < layout.max_model_len ? "the KV cache holds only" : "the maximum context length is";
  if (length + std::min(request.max_tokens.value_or(1), 1) > limit) {
    fail<InvalidArgument>("the prompt has {} tokens, but {} {} tokens, output included", length,
                          bound, limit);
  }
  const int64_t room = limit - length;
  if (request.max_tokens.value_or(0) > room) {
    fail<InvalidArgument>(
        "the prompt has {} tokens and max_tokens is {}, but {} {} tokens: max_tokens can be at "
        "most {}",
        length, *request.max_tokens, bound, limit, room);
  }

  const auto stray = std::ranges::find_if(
      prompt, [&](TokenId token) { return token < 0 || token >= layout.vocabulary; });
  if (stray != prompt.end()) {
    fail<InvalidArgument>("the prompt has token id {} at position {}, but ids run from 0 to {}",
                          *stray, stray - prompt.begin(), layout.vocabulary - 1);
  }

  const int64_t most = request.max_tokens.value_or(room);
  if (request.sampling.min_tokens > most) {
    fail<InvalidArgument>("min_tokens is {}, but at most {} tokens can be generated",
                          request.sampling.min_tokens, most);
  }
}

/// The sampler has one table for a sequence's biased tokens and, under `min_tokens`, its stop
/// tokens.
void validate_special_token_count(const RequestGroup& request) {
  std::set<TokenId> tokens(std::from_range, request.sampling.logit_bias | std::views::keys);
  tokens.insert_range(request.model_logit_bias | std::views::keys);
  if (request.sampling.min_tokens > 0) {
    tokens.insert_range(request.sampling.stop_tokens);
    tokens.insert_range(request.end_tokens);
  }
  if (std::ssize(tokens) <= sampling::kMaxSpecialTokens) return;
  fail<InvalidArgument>(
      "logit_bias and, under min_tokens, the stop tokens name {} different tokens with the "
      "model's own, over the limit of {}",
      tokens.size(), sampling::kMaxSpecialTokens);
}

}  // namespace

std::shared_ptr<const RequestGroup> make_group(Request request) {
  RequestGroup group{.sampling = std::move(request.sampling),
                     .max_tokens = request.max_tokens,
                     .prompt_logprobs = request.prompt_logprobs,
                     .cache_partition = std::move(request.cache_partition)};
  group.prompts.push_back(std::move(request.prompt));
  if (request.mask) {
    group.make_mask = [mask = std::move(request.mask)](std::span<const TokenId>) { return mask; };
  }
  return std::make_shared<const RequestGroup>(std::move(group));
}

Update get_failure(const std::exception& error) {
  const bool is_invalid = dynamic_cast<const InvalidArgument*>(&error) != nullptr;
  const bool is_overloaded = dynamic_cast<const Overloaded*>(&error) != nullptr;
  return {.finish = FinishReason::error,
          .error = error.what(),
          .error_kind = is_invalid      ? ErrorKind::invalid_request
                        : is_overloaded ? ErrorKind::overloaded
                                        : ErrorKind::internal};
}

int context_limit(const Layout& layout) {
  return static_cast<int>(
      std::min<int64_t>(layout.max_model_len, int64_t{layout.page_count} * layout.page_size));
}

void validate(const RequestGroup& request, const Layout& layout) {
  if (request.max_tokens.value_or(0) < 0) {
    fail<InvalidArgument>("max_tokens must be at least 0, but is {}", *request.max_tokens);
  }
  validate(request.sampling, layout.vocabulary);
  validate(
      SamplingParams{.logit_bias = request.model_logit_bias, .stop_tokens = request.end_tokens},
      layout.vocabulary);
  validate_special_token_count(request);
  for (const auto& prompt : request.prompts) validate_prompt(prompt, request, layout);
}

}  // namespace treadle
