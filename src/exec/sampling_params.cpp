#include "treadle/sampling_params.h"

#include <limits>
#include <string_view>

#include "base/error.h"

namespace treadle {
namespace {

template <class T>
void require_within(std::string_view field, T value, std::type_identity_t<T> low,
                    std::type_identity_t<T> high) {
  const bool within = value >= low && value <= high;  // False for NaN.
  if (!within) fail<InvalidArgument>("{} must be from {} to {}, not {}", field, low, high, value);
}

}  // namespace

void validate(const SamplingParams& params, int token_count) {
  constexpr int kLargest = std::numeric_limits<int>::max();
  require_within("temperature", params.temperature, 0, 100);
  require_within("top_k", params.top_k, -1, kLargest);
  require_within("top_p", params.top_p, 0, 1);
  require_within("min_p", params.min_p, 0, 1);
  require_within("presence_penalty", params.presence_penalty, -2, 2);
  require_within("frequency_penalty", params.frequency_penalty, -2, 2);
  require_within("repetition_penalty", params.repetition_penalty, 0.01F, 100);
  require_within("min_tokens", params.min_tokens, 0, kLargest);
  require_within("logprobs", params.logprobs.value_or(0), 0, kMaxTopLogprobs);

  require_within("the length of logit_bias", params.logit_bias.size(), 0, kMaxLogitBiases);
  for (const auto& [token, bias] : params.logit_bias) {
    require_within("a token in logit_bias", token, 0, token_count - 1);
    require_within("a value in logit_bias", bias, -100, 100);
  }
  require_within("the number of stop tokens", params.stop_tokens.size(), 0, kMaxStopTokens);
  for (const TokenId token : params.stop_tokens) {
    require_within("a stop token", token, 0, token_count - 1);
  }
}

}  // namespace treadle
