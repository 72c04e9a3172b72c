#pragma once

#include <span>
#include <string>
#include <vector>

#include "text/grammar.h"

namespace treadle::grammar {

/// The part of a chat reply that its prompt has already written, as far as the rules care.
struct Opening {
  std::vector<TokenId> markers;
  std::string then;
};

/// The tokens that give a model's replies their structure, and the rules for whole replies.
class ReplyRules {
 public:
  /// The tokenizer must outlive it.
  ReplyRules(const Tokenizer& tokenizer, ReplyFormat format, std::vector<TokenId> end_tokens);

  /// The tokens that rules name by id, and that are never read as text.
  std::vector<TokenId> markers() const;
  /// The grammar of a reply and its end token, in xgrammar's notation. More end tokens may follow.
  std::string print(const Constraint& constraint) const;
  Opening written_by(std::span<const TokenId> prompt) const;

 private:
  const Tokenizer& tokenizer_;
  ReplyFormat format_;
  std::vector<TokenId> end_tokens_;
};

}  // namespace treadle::grammar
