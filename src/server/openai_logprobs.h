#pragma once

#include <span>
#include <string>

#include "schedule/request.h"
#include "server/json_writer.h"
#include "text/tokenizer.h"

namespace treadle {

/// A token that is not whole characters is spelt as OpenAI spells it, so that no two look alike.
std::string token_name(const Tokenizer& tokenizer, TokenId token);

/// Tokens with their log-probabilities. The first token of a prompt has none, so there may be one
/// token more: `logprobs` belongs to the last ones.
struct ScoredTokens {
  std::span<const TokenId> tokens;
  std::span<const Logprobs> logprobs;
};

/// Writes log-probabilities in the three shapes that the API has for them.
struct LogprobsWriter {
  const Tokenizer& tokenizer;
  int top = 0;  ///< How many of the likeliest tokens to give.
  bool tokens_as_ids = false;

  void write_chat(JsonWriter& json, ScoredTokens scored) const;
  /// `offset` counts the characters that earlier calls for this choice have covered.
  void write_completion(JsonWriter& json, ScoredTokens scored, size_t& offset) const;
  /// vLLM's `prompt_logprobs`.
  void write_prompt(JsonWriter& json, ScoredTokens scored) const;
};

}  // namespace treadle
