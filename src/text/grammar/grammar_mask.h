#pragma once

#include <optional>
#include <span>

#include "base/budget.h"
#include "base/token_mask.h"
#include "text/grammar/metered_xgrammar.h"
#include "text/grammar/reply_rules.h"

namespace treadle::grammar {

/// The masks of one completion under a compiled grammar, within limits on work and memory.
class GrammarMask final : public TokenMask {
 public:
  /// Does no parsing: the first call to `allow` creates the matcher.
  GrammarMask(xgrammar::CompiledGrammar grammar, Opening opening, Reservation memory);

  void allow(std::span<const TokenId> output, std::span<const TokenId> drafts,
             std::span<uint32_t> masks) override;

 private:
  /// Accepts `tokens` and fills `mask` for the next token, within the budget of one mask.
  void compute_mask(std::span<const TokenId> tokens, std::span<uint32_t> mask);
  void create_matcher();
  void accept_token(TokenId token);
  void fill_mask(std::span<uint32_t> mask);

  xgrammar::CompiledGrammar grammar_;
  Opening opening_;
  std::optional<xgrammar::GrammarMatcher> matcher_;
  size_t output_token_count_ = 0;
  int64_t available_work_units_;
  int64_t matcher_bytes_ = 0;
  Reservation memory_;
  std::exception_ptr error_;
};

}  // namespace treadle::grammar
