#include "text/grammar/grammar_mask.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/integers.h"
#include "text/grammar/work_budget.h"

namespace treadle::grammar {
namespace {

// A mask delays every sequence in its step, so work is rate-limited by a token bucket.
constexpr int64_t kMaxUnitsPerMask = 100 * kUnitsPerMillisecond;
constexpr int64_t kRefillUnitsPerMask = 10 * kUnitsPerMillisecond;
constexpr int64_t kBucketUnits = 500 * kUnitsPerMillisecond;

// The matcher keeps its Earley sets for the whole output.
constexpr int64_t kBaseMatcherBytes = 16 << 20;
constexpr int64_t kMatcherBytesPerToken = 16 << 10;
// This much is not charged to the reservation: the KV cache's size bounds it for all sequences.
constexpr int64_t kUnchargedBaseBytes = 256 << 10;
constexpr int64_t kUnchargedBytesPerToken = 4 << 10;

}  // namespace

GrammarMask::GrammarMask(xgrammar::CompiledGrammar grammar, Opening opening, Reservation memory)
    : grammar_(std::move(grammar)),
      opening_(std::move(opening)),
      available_work_units_(kBucketUnits),
      memory_(std::move(memory)) {}

void GrammarMask::allow(std::span<const TokenId> output, std::span<const TokenId> drafts,
                        std::span<uint32_t> masks) {
  if (error_) std::rethrow_exception(error_);
  try {
    const size_t stride = masks.size() / (1 + drafts.size());
    auto mask = masks.first(stride);
    compute_mask(output.subspan(std::exchange(output_token_count_, output.size())), mask);

    int accepted_draft_count = 0;
    for (const TokenId draft : drafts) {
      if ((mask[draft / 32] >> draft % 32 & 1) == 0) break;
      mask = masks.subspan(++accepted_draft_count * stride, stride);
      compute_mask({&draft, 1}, mask);
    }
    matcher_->Rollback(accepted_draft_count);
  } catch (...) {
    // An interrupted matcher is in an inconsistent state.
    matcher_.reset();
    error_ = std::current_exception();
    throw;
  }
}

void GrammarMask::compute_mask(std::span<const TokenId> tokens, std::span<uint32_t> mask) {
  available_work_units_ = std::min(available_work_units_ + kRefillUnitsPerMask, kBucketUnits);
  const auto token_count = static_cast<int64_t>(output_token_count_);
  const int64_t max_matcher_bytes = kBaseMatcherBytes + kMatcherBytesPerToken * token_count;
  WorkBudget budget({
      .max_work_units = std::min(available_work_units_, kMaxUnitsPerMask),
      .max_bytes = max_matcher_bytes - matcher_bytes_,
      .error_message = "the grammar is too ambiguous to compute its token masks",
  });
  budget.run([&] {
    if (!matcher_) create_matcher();
    for (const TokenId token : tokens) accept_token(token);
    fill_mask(mask);
  });
  budget.check_limits();
  available_work_units_ -= budget.get_work_units();
  matcher_bytes_ += budget.get_bytes();
  const int64_t uncharged_bytes = kUnchargedBaseBytes + kUnchargedBytesPerToken * token_count;
  memory_.resize(std::max<int64_t>(matcher_bytes_ - uncharged_bytes, 0));
}

void GrammarMask::create_matcher() {
  matcher_.emplace(grammar_);
  for (const TokenId marker : opening_.markers) accept_token(marker);
  if (!opening_.then.empty()) matcher_->AcceptString(opening_.then);
}

void GrammarMask::accept_token(TokenId token) {
  if (!matcher_->AcceptToken(token)) fail("token {} breaks the grammar", token);
}

/// The model's head can have more rows than the tokenizer has tokens, or fewer.
void GrammarMask::fill_mask(std::span<uint32_t> mask) {
  const int token_count = grammar_.GetTokenizerInfo().GetVocabSize();
  int64_t word_count = ceil_div(token_count, 32);
  std::vector<uint32_t> scratch(std::ssize(mask) < word_count ? word_count : 0);
  uint32_t* words = scratch.empty() ? mask.data() : scratch.data();
  DLTensor tensor{.data = words,
                  .device = {kDLCPU, 0},
                  .ndim = 1,
                  .dtype = xgrammar::GetBitmaskDLType(),
                  .shape = &word_count};
  matcher_->FillNextTokenBitmask(&tensor);
  words[word_count - 1] &= ~0U >> (word_count * 32 - token_count);
  if (!scratch.empty()) std::copy_n(scratch.begin(), mask.size(), mask.begin());
}

}  // namespace treadle::grammar
