#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "base/budget.h"
#include "schedule/request.h"
#include "text/tokenizer.h"

namespace treadle {

/// The memory that a request's output may take, from its generation until it is serialised.
struct OutputBudget {
  Reservation reservation;
  int64_t fixed_bytes = 0;  ///< The part of the response that does not depend on the output.
  int prompt_logprobs_copy_count = 1;  ///< How often the response has each prompt's.
  /// The reader keeps all that it has read, to serialise it at the end.
  bool reader_accumulates = false;
};

/// Carries a request's updates from the engine's thread to its reader, merged per choice, and
/// charges them to an OutputBudget. If that is exhausted or the reader falls `kMaxUnreadTokens`
/// behind, every later update is replaced by a failure.
class UpdateQueue {
 public:
  static constexpr size_t kMaxUnreadTokens = 1 << 16;

  /// Throws InvalidArgument if the output that is known beforehand can never fit the budget. That
  /// is charged with the first update, so a request that waits takes nothing from those that run.
  /// `wake` is called when the queue stops being empty.
  UpdateQueue(const Tokenizer& tokenizer, const RequestGroup& request, OutputBudget budget,
              std::function<void()> wake);

  void push(Update update);
  /// Waits up to `timeout` for an update. Returns at most one for each choice.
  std::vector<Update> pop_all(std::chrono::milliseconds timeout);
  /// `wake` is never called after this returns.
  void close();
  /// An estimate of the bytes that serialising the unread and the accumulated output takes.
  int64_t get_output_bytes() const;

 private:
  static constexpr int kAbsent = -1;

  int64_t estimate_token_bytes(TokenId token) const;
  int64_t estimate_bytes(std::span<const Logprobs> logprobs) const;
  int64_t estimate_prompt_bytes(size_t logprob_count) const;
  void charge(const Update& update);

  const Tokenizer& tokenizer_;
  const std::optional<int> top_count_;

  mutable std::mutex mutex_;
  std::condition_variable filled_;
  std::vector<Update> updates_;
  std::vector<int> update_indices_;  ///< Per choice: its index in `updates_`.
  size_t unread_token_count_ = 0;
  int64_t unread_bytes_ = 0;
  int64_t uncharged_bytes_ = 0;  ///< Until the first update.
  OutputBudget budget_;
  std::optional<Update> failure_;
  std::function<void()> wake_;
};

}  // namespace treadle
