#pragma once

#include <array>
#include <functional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/tokenizer.h"

namespace treadle::tokenizer {

struct AddedToken {
  TokenId id = 0;
  bool control = false;      ///< Never matches in plain text.
  bool is_chat_tag = false;  ///< Never matches in a range with `is_literal`.
  bool single_word = false;  ///< Never matches next to a word character.
  bool lstrip = false;       ///< Swallows the white space before it,
  bool rstrip = false;       ///< or after it.
};

/// Tokens that are found whole in a text, leftmost and longest first, before any merging.
class AddedTokens {
 public:
  void add(std::string_view content, const AddedToken& token);

  /// Hands the tokens to `found`, and what lies between them to `rest`, in order.
  void split(std::string_view text, std::span<const TextRange> plain,
             const std::function<void(TokenId)>& found,
             const std::function<void(TextRange)>& rest) const;

 private:
  struct Match {
    const AddedToken* token = nullptr;
    size_t end = 0;
  };

  /// The longest token at `begin` that `plain` allows. Every range in `plain` ends after `begin`.
  Match longest(std::string_view text, size_t begin, std::span<const TextRange> plain) const;

  std::array<bool, 256> first_bytes_{};
  std::unordered_map<uint64_t, uint32_t> edges_;  ///< A trie; node 0 is the root.
  std::unordered_map<uint32_t, AddedToken> ends_;
};

}  // namespace treadle::tokenizer
