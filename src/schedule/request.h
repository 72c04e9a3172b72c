#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/token_mask.h"
#include "exec/executor.h"

namespace treadle {

enum class RequestId : uint64_t {};

struct Request {
  std::vector<TokenId> prompt;
  SamplingParams sampling;
  std::optional<int> max_tokens;  ///< Absent: until the context is full. 0 only reads the prompt.
  /// Report the log-probability of each prompt token after the first, as `sampling.logprobs` asks.
  bool prompt_logprobs = false;
  /// Requests share cached prefixes only if this is equal.
  std::string cache_partition;
  std::shared_ptr<TokenMask> mask;  ///< Optional, and for this request alone.
};

/// Prompts that are each continued `n` times with the same settings. Choice `p * n + i` is the i-th
/// continuation of prompt p. A choice copies nothing from here until it is admitted.
struct RequestGroup {
  int get_choice_count() const { return static_cast<int>(prompts.size()) * n; }
  std::span<const TokenId> get_prompt(int choice) const { return prompts[choice / n]; }

  std::vector<std::vector<TokenId>> prompts;
  int n = 1;
  SamplingParams sampling;  ///< Each choice of a prompt derives its own seed from this one's.
  std::optional<int> max_tokens;
  bool prompt_logprobs = false;  ///< Only the first choice of each prompt reports them.
  std::string cache_partition;
  /// Optional. Called once for each choice, with its prompt, when it first needs a mask.
  std::function<std::shared_ptr<TokenMask>(std::span<const TokenId>)> make_mask;
  /// The model's own stop tokens and biases. They join those of `sampling`, and have limits of
  /// their own.
  std::vector<TokenId> end_tokens;
  std::vector<std::pair<TokenId, float>> model_logit_bias;
  int tenant = 0;  ///< The index of the API key. Tenants get equal shares of the engine.
};

/// A group with one choice.
std::shared_ptr<const RequestGroup> make_group(Request request);

enum class FinishReason { stop, length, cancelled, error };

/// The cause of `FinishReason::error`.
enum class ErrorKind { internal, invalid_request, overloaded };

struct Logprobs {
  float logprob = 0;
  std::vector<TokenLogprob> top;

  bool operator==(const Logprobs&) const = default;
};

/// What a choice gained in one step.
struct Update {
  int choice = 0;
  std::vector<TokenId> tokens;            ///< A stop token is included.
  std::vector<Logprobs> logprobs;         ///< One per token, if asked for.
  std::vector<Logprobs> prompt_logprobs;  ///< All in the first update, if asked for.
  int cached_tokens = 0;                  ///< Of the prompt.
  std::optional<FinishReason> finish;     ///< Set on the last update, which always comes.
  std::string error;
  ErrorKind error_kind = ErrorKind::internal;
  float queue_seconds = 0;  ///< From its submission until it first ran. Set by the engine.
};

/// The last update of a choice that fails with this exception.
Update get_failure(const std::exception& error);

/// The most tokens that one sequence can have, prompt and output together.
int context_limit(const Layout& layout);

/// Throws InvalidArgument, naming the cause, unless every choice can run to its end.
void validate(const RequestGroup& request, const Layout& layout);

}  // namespace treadle
