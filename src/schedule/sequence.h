#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cache/cache.h"
#include "schedule/request.h"

namespace treadle {

struct GroupState;

/// A choice, from its arrival until the last step that names it has retired.
struct Sequence {
  /// `seed` is used if the request has none.
  Sequence(RequestId id, std::shared_ptr<const RequestGroup> shared_request, int choice,
           std::shared_ptr<GroupState> group, uint64_t seed, int context);

  /// Fills in `tokens` and `sampling`, at its first admission.
  void copy_request();

  std::span<const TokenId> get_tokens() const {
    return tokens.empty() ? request->get_prompt(choice) : tokens;
  }
  int length() const { return tokens.empty() ? prompt_length : static_cast<int>(tokens.size()); }
  Prefix prefix(int count) const {
    return {request->cache_partition, get_tokens().first(count), prompt_length};
  }
  /// Its next row is one token, which the last row draws or has drawn.
  bool decodes() const { return planned >= prompt_length && planned + 1 >= length(); }
  /// The position up to which it has reported, or need not report, prompt log-probabilities.
  int scored() const { return scores_prompt ? static_cast<int>(prompt_logprobs.size()) : limit; }

  /// Takes in a retired row's outputs. Returns what the caller should hear of it, if anything.
  std::optional<Update> absorb(const Row& row, const RowResult& outcome, const StepResult& result);

  RequestId id;
  std::shared_ptr<const RequestGroup> request;
  int choice;
  std::shared_ptr<GroupState> group;
  /// The prompt, then what retired steps have generated. Empty until `copy_request`.
  std::vector<TokenId> tokens;
  int prompt_length;
  int limit;  ///< On the length of `tokens`.

  int planned = 0;   ///< Positions given to steps so far.
  int computed = 0;  ///< Positions whose steps have retired.
  int rows_in_flight = 0;
  bool finished = false;       ///< Its last update has been made.
  bool failed = false;         ///< What it computed last is not fit to cache.
  std::optional<Lease> lease;  ///< While it runs.
  /// Ascending positions: the first row to reach each gives a snapshot.
  std::vector<int> snapshot_points;
  int awaited = 0;    ///< The longest prefix that it has waited for another sequence to compute.
  int followers = 0;  ///< How many wait for it.
  std::optional<int> cached_tokens;  ///< Set when it is first admitted.

  bool seeded;         ///< The caller chose the seed, so speculation must not change the text.
  bool scores_prompt;  ///< Until its first update.
  std::shared_ptr<TokenMask> mask;
  std::optional<Update> mask_failure;
  bool mask_deferred = false;  ///< See `MaskJob::defer`.
  SamplingParams sampling;     ///< Has a seed. The stop tokens are sorted.
  std::vector<Logprobs> prompt_logprobs;
};

}  // namespace treadle
