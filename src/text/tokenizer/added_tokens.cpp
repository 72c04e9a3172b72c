#include "text/tokenizer/added_tokens.h"

#include <algorithm>

#include "text/tokenizer/unicode.h"

namespace treadle::tokenizer {
namespace {

uint64_t edge(uint32_t node, char byte) { return uint64_t{node} << 8 | static_cast<uint8_t>(byte); }

bool touches_word(std::string_view text, TextRange range) {
  return (range.begin > 0 && is_word(last_character(text.substr(0, range.begin)).code)) ||
         (range.end < text.size() && is_word(first_character(text.substr(range.end)).code));
}

std::string_view strip_end(std::string_view text) {
  while (!text.empty() && is_space(last_character(text).code)) {
    text.remove_suffix(last_character(text).length);
  }
  return text;
}

std::string_view strip_start(std::string_view text) {
  while (!text.empty() && is_space(first_character(text).code)) {
    text.remove_prefix(first_character(text).length);
  }
  return text;
}

/// Whether `token` may overlap the ranges in `plain` that begin before `end`.
bool may_match(const AddedToken& token, size_t end, std::span<const TextRange> plain) {
  for (const TextRange& range : plain) {
    if (range.begin >= end) break;
    if (token.control || (token.is_chat_tag && range.is_literal)) return false;
  }
  return true;
}

}  // namespace

void AddedTokens::add(std::string_view content, const AddedToken& token) {
  if (content.empty()) return;
  first_bytes_[static_cast<uint8_t>(content[0])] = true;
  uint32_t node = 0;
  for (const char byte : content) {
    node = edges_.try_emplace(edge(node, byte), edges_.size() + 1).first->second;
  }
  ends_[node] = token;
}

AddedTokens::Match AddedTokens::longest(std::string_view text, size_t begin,
                                        std::span<const TextRange> plain) const {
  Match match;
  uint32_t node = 0;
  for (size_t end = begin + 1; end <= text.size(); ++end) {
    const auto child = edges_.find(edge(node, text[end - 1]));
    if (child == edges_.end()) break;
    node = child->second;
    const auto found = ends_.find(node);
    if (found != ends_.end() && may_match(found->second, end, plain)) {
      match = {&found->second, end};
    }
  }
  return match;
}

void AddedTokens::split(std::string_view text, std::span<const TextRange> plain,
                        const std::function<void(TokenId)>& found,
                        const std::function<void(TextRange)>& rest) const {
  size_t done = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (!first_bytes_[static_cast<uint8_t>(text[at])]) continue;
    while (!plain.empty() && plain.front().end <= at) plain = plain.subspan(1);
    const auto [token, end] = longest(text, at, plain);
    if (!token) continue;
    const size_t begin = at;
    at = end - 1;
    if (token->single_word && touches_word(text, {begin, end})) continue;

    // White space that the last token swallowed can still be a token itself, so `done` may be
    // ahead.
    std::string_view before = slice(text, {done, std::max(done, begin)});
    if (token->lstrip) before = strip_end(before);
    if (!before.empty()) rest({done, done + before.size()});
    found(token->id);
    done = token->rstrip ? text.size() - strip_start(text.substr(std::max(done, end))).size() : end;
  }
  if (done < text.size()) rest({done, text.size()});
}

}  // namespace treadle::tokenizer
