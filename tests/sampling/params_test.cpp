#include <gmock/gmock.h>

#include "sampling/reference.h"
#include "treadle/sampling_params.h"

namespace treadle {
namespace {

TEST(SamplingParams, TakesTheEndsOfEachRange) {
  EXPECT_NO_THROW(validate({}, 1));
  EXPECT_NO_THROW(validate({.temperature = 0,
                            .top_k = -1,
                            .top_p = 0,
                            .min_p = 1,
                            .presence_penalty = -2,
                            .frequency_penalty = 2,
                            .logit_bias = {{0, -100}, {9, 100}},
                            .stop_tokens = {0, 9},
                            .logprobs = kMaxTopLogprobs},
                           10));
}

TEST(SamplingParams, NamesTheFieldThatIsOutOfRange) {
  const std::vector<std::pair<SamplingParams, const char*>> cases = {
      {{.temperature = -1}, "temperature must be from 0 to 100, not -1"},
      {{.temperature = kNan}, "temperature"},
      {{.top_k = -2}, "top_k"},
      {{.top_p = 1.5F}, "top_p"},
      {{.min_p = kNan}, "min_p"},
      {{.presence_penalty = 3}, "presence_penalty"},
      {{.frequency_penalty = -3}, "frequency_penalty"},
      {{.repetition_penalty = 0}, "repetition_penalty"},
      {{.logit_bias = {{10, 1}}}, "a token in logit_bias"},
      {{.logit_bias = {{1, kMasked}}}, "a value in logit_bias"},
      {{.logit_bias = {kMaxLogitBiases + 1, {1, 1}}}, "the length of logit_bias"},
      {{.stop_tokens = {-1}}, "a stop token"},
      {{.stop_tokens = std::vector<TokenId>(kMaxStopTokens + 1)}, "the number of stop tokens"},
      {{.min_tokens = -1}, "min_tokens"},
      {{.logprobs = kMaxTopLogprobs + 1}, "logprobs"},
  };
  for (const auto& [params, cause] : cases) {
    EXPECT_THAT([&] { validate(params, 10); },
                testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(cause)));
  }
}

}  // namespace
}  // namespace treadle
