#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "treadle/types.h"

namespace treadle {

inline constexpr int kMaxTopLogprobs = 20;
inline constexpr int kMaxLogitBiases = 1024;
inline constexpr int kMaxStopTokens = 256;

/// How a sequence draws its tokens. The stages apply in this order: bias, masks and penalties;
/// temperature; min-p; top-k; top-p on what top-k left.
struct SamplingParams {
  float temperature = 1;  ///< 0 is greedy.
  int top_k = 0;          ///< 0 or -1 is off.
  float top_p = 1;        ///< 1 is off and 0 is greedy.
  float min_p = 0;
  std::optional<uint64_t> seed;  ///< Absent: the engine picks one at random.

  float presence_penalty = 0;    ///< On generated tokens.
  float frequency_penalty = 0;   ///< On generated tokens.
  float repetition_penalty = 1;  ///< On prompt and generated tokens.
  std::vector<std::pair<TokenId, float>> logit_bias;

  /// Tokens that end the sequence. None is drawn until `min_tokens` have been generated.
  std::vector<TokenId> stop_tokens;
  int min_tokens = 0;

  /// Report each token's log-probability, and this many of the likeliest. They are the model's
  /// own: taken before every stage above.
  std::optional<int> logprobs;
};

/// Throws InvalidArgument, naming the field, unless every value is in range and every id is below
/// `token_count`.
void validate(const SamplingParams& params, int token_count);

}  // namespace treadle
