#include "text/reply/token_parser.h"

#include <algorithm>

namespace treadle {

void Deltas::add(ReplyDelta::Kind kind, std::string_view text) {
  if (text.empty()) return;
  begun_ = true;
  if (deltas_.empty() || deltas_.back().kind != kind || kind == ReplyDelta::Kind::call) {
    deltas_.push_back({kind});
  }
  deltas_.back().text += text;
}

TokenParser::TokenParser(const Tokenizer& tokenizer)
    : tokenizer_(tokenizer), detokenizer_(tokenizer) {}

TokenId TokenParser::marker(std::string_view text) {
  const std::optional<TokenId> token = tokenizer_.find_added(text);
  if (token) markers_.push_back(*token);
  return token.value_or(kNoToken);
}

std::vector<ReplyDelta> TokenParser::push(std::span<const TokenId> tokens) {
  for (const TokenId token : tokens) {
    if (tokenizer_.is_special(token) || std::ranges::count(markers_, token) > 0) {
      pass_text(detokenizer_.finish());
      on_marker(token);
    } else {
      pass_text(detokenizer_.push(token));
    }
  }
  return out_.take();
}

std::vector<ReplyDelta> TokenParser::finish() {
  pass_text(detokenizer_.finish());
  on_finish();
  return out_.take();
}

void TokenParser::pass_text(const std::string& text) {
  if (!text.empty()) on_text(text);
}

}  // namespace treadle
