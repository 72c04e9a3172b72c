#include "engine/update_queue.h"

#include <utility>

#include "engine/reply.h"

namespace treadle {
namespace {

/// The JSON around one log-probability, and its struct.
constexpr int64_t kLogprobBytes = 64;
/// A token's byte is written as text, which escaping can make six times as long, and as a number.
constexpr int64_t kBytesPerTextByte = 10;
/// Assumed for a prompt's likeliest tokens until they are known.
constexpr int64_t kTypicalTokenBytes = 4 * kBytesPerTextByte;

}  // namespace

UpdateQueue::UpdateQueue(const Tokenizer& tokenizer, const RequestGroup& request,
                         OutputBudget budget, std::function<void()> wake)
    : tokenizer_(tokenizer),
      top_count_(request.sampling.logprobs),
      update_indices_(request.get_choice_count(), kAbsent),
      budget_(std::move(budget)),
      wake_(std::move(wake)) {
  uncharged_bytes_ = budget_.fixed_bytes;
  for (const auto& prompt : request.prompts) {
    if (!request.prompt_logprobs) break;
    uncharged_bytes_ += estimate_prompt_bytes(prompt.size() - 1);
    for (const TokenId token : prompt) {
      uncharged_bytes_ += budget_.prompt_logprobs_copy_count * estimate_token_bytes(token);
    }
  }
  budget_.reservation.check_amount(uncharged_bytes_);
}

int64_t UpdateQueue::estimate_token_bytes(TokenId token) const {
  return kBytesPerTextByte * std::ssize(tokenizer_.bytes(token));
}

int64_t UpdateQueue::estimate_bytes(std::span<const Logprobs> logprobs) const {
  int64_t bytes = 0;
  for (const Logprobs& position : logprobs) {
    bytes += kLogprobBytes;
    for (const TokenLogprob& entry : position.top) {
      bytes += kLogprobBytes + estimate_token_bytes(entry.token);
    }
  }
  return bytes;
}

int64_t UpdateQueue::estimate_prompt_bytes(size_t logprob_count) const {
  return budget_.prompt_logprobs_copy_count * static_cast<int64_t>(logprob_count) *
         (kLogprobBytes + top_count_.value_or(0) * (kLogprobBytes + kTypicalTokenBytes));
}

void UpdateQueue::charge(const Update& update) {
  unread_token_count_ += update.tokens.size();
  if (unread_token_count_ > kMaxUnreadTokens) throw Error("the reply was not read fast enough");

  int64_t bytes = estimate_bytes(update.logprobs);
  for (const TokenId token : update.tokens) bytes += sizeof token + estimate_token_bytes(token);
  const int64_t prompt_correction =
      budget_.prompt_logprobs_copy_count * estimate_bytes(update.prompt_logprobs) -
      estimate_prompt_bytes(update.prompt_logprobs.size());
  budget_.reservation.resize(budget_.reservation.amount() + uncharged_bytes_ + bytes +
                             prompt_correction);
  uncharged_bytes_ = 0;
  unread_bytes_ += bytes;
}

void UpdateQueue::push(Update update) {
  const std::scoped_lock lock(mutex_);
  const int choice = update.choice;
  try {
    if (!failure_) charge(update);
  } catch (const Error& error) {
    failure_ = get_failure(error);
  }
  if (failure_) {
    update = *failure_;
    update.choice = choice;
  }
  if (const int index = update_indices_[choice]; index != kAbsent) {
    return append(updates_[index], std::move(update));
  }
  update_indices_[choice] = static_cast<int>(updates_.size());
  updates_.push_back(std::move(update));
  if (updates_.size() > 1) return;
  filled_.notify_one();
  if (wake_) wake_();
}

std::vector<Update> UpdateQueue::pop_all(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  if (timeout.count() > 0) filled_.wait_for(lock, timeout, [&] { return !updates_.empty(); });
  for (const Update& update : updates_) update_indices_[update.choice] = kAbsent;
  if (!budget_.reader_accumulates) {
    budget_.reservation.resize(budget_.reservation.amount() - unread_bytes_);
  }
  unread_token_count_ = 0;
  unread_bytes_ = 0;
  return std::exchange(updates_, {});
}

void UpdateQueue::close() {
  const std::scoped_lock lock(mutex_);
  wake_ = nullptr;
  budget_.reservation = {};
}

int64_t UpdateQueue::get_output_bytes() const {
  const std::scoped_lock lock(mutex_);
  return budget_.reservation.amount() + uncharged_bytes_;
}

}  // namespace treadle
