#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/pipeline.h"
#include "server/json_body.h"

namespace treadle {

inline constexpr int kMaxN = 128;
inline constexpr size_t kMaxChoices = 1024;  ///< Prompts times n.
inline constexpr size_t kMaxStops = 64;
inline constexpr size_t kMaxStopBytes = 4096;  ///< Of all stop strings together.
inline constexpr size_t kMaxSaltBytes = 1024;
inline constexpr size_t kMaxTokenIds = size_t{1} << 21;       ///< In one array.
inline constexpr size_t kMaxDecodedBytes = size_t{16} << 20;  ///< Of the token ids in a request.

/// What a request is read against.
struct ServedModel {
  const TextModel& text;
  const SamplingParams& default_sampling;
  std::vector<std::string> names;
  int context = 0;                        ///< The most tokens in a prompt and its reply.
  std::string template_variables = "{}";  ///< A JSON object. A request's own take their place.

  /// Throws a Refusal unless this is one of the names.
  void require_name(const std::string& name) const;
  /// The name that a request asks for, which is checked, or else the first.
  std::string name_in(const Fields& request) const;
};

/// What to generate, and what to report. Every protocol's request becomes one of OpenAI's.
struct ApiRequest {
  TextRequest text;
  std::string model;
  bool stream = false;
  bool include_usage = false;     ///< In a last event.
  bool continuous_usage = false;  ///< In every event too.
  bool return_token_ids = false;
  bool tokens_as_ids = false;          ///< Log-probabilities name tokens as "token_id:N".
  std::optional<int> logprobs;         ///< With this many of the likeliest tokens.
  std::optional<int> prompt_logprobs;  ///< Likewise.
  std::vector<std::string> echoes;     ///< The text of each prompt, if it is to be echoed.
  std::string repeated_settings;       ///< JSON members for /v1/responses to give back.
  Reservation memory;                  ///< Of the queue's budget.
};

// Each reads a body and encodes its prompts, or throws InvalidArgument.
ApiRequest read_chat_request(Json& body, const ServedModel& model);
ApiRequest read_completion_request(Json& body, const ServedModel& model);
/// The prompt of a chat request, which need not fit the context: it may have kMaxTokenIds.
std::vector<TokenId> read_chat_prompt(Json& body, const ServedModel& model);

/// Throws a Refusal that names `field` if these token arrays decode to over kMaxDecodedBytes.
void check_decoded_size(std::span<const std::vector<TokenId>> arrays, std::string_view field,
                        const Tokenizer& tokenizer);
/// An array of ids that are all in the vocabulary.
std::vector<TokenId> read_tokens(const Json& ids, std::string_view field,
                                 const Tokenizer& tokenizer);

}  // namespace treadle
