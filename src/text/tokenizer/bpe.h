#pragma once

#include <array>
#include <atomic>
#include <string>
#include <string_view>
#include <vector>

#include "treadle/types.h"

namespace treadle::tokenizer {

constexpr TokenId kNoToken = -1;

/// A string for each token, all in one allocation.
class TokenStrings {
 public:
  void set(TokenId token, std::string_view text);
  /// Empty for any id that was not set.
  std::string_view operator[](TokenId token) const {
    if (token < 0 || token >= size()) return {};
    return {bytes_.data() + spans_[token].offset, spans_[token].length};
  }
  int size() const { return static_cast<int>(spans_.size()); }

 private:
  struct Span {
    uint32_t offset = 0;
    uint32_t length = 0;
  };

  std::string bytes_;
  std::vector<Span> spans_;
};

struct BpeOptions {
  /// Words begin as single bytes, not as characters.
  bool byte_level = false;
  /// A character with no token becomes the tokens <0x00> to <0xFF>.
  bool byte_fallback = false;
  /// A word that is in the vocabulary is that token, whatever the merges would make of it.
  bool ignore_merges = false;
  /// Stands for what has no token. Without one, that is dropped.
  TokenId unknown = kNoToken;
  bool fuse_unknown = false;
};

/// Byte-pair encoding over flat, open-addressed tables. Safe to encode from many threads.
class Bpe {
 public:
  Bpe() = default;
  Bpe(TokenStrings vocabulary, size_t merge_count, const BpeOptions& options);

  /// Adds the next of `merge_count` merges, which joins the first `left_length` bytes of `joined`
  /// to the rest. Returns false if one of the three is not in the vocabulary.
  bool add_merge(std::string_view joined, size_t left_length);

  /// Appends the tokens of one word.
  void encode(std::string_view word, std::vector<TokenId>& tokens) const;
  /// A number of tokens that the word has at least, found without merging. It reads no further once
  /// the number is over `enough`.
  size_t fewest_tokens(std::string_view word, size_t enough) const;

 private:
  static constexpr uint32_t kNoRank = UINT32_MAX;
  /// A longer word is merged in windows of this many symbols, whose heap fits the L1 cache.
  static constexpr size_t kWindowSymbols = 512;

  struct Entry {
    uint32_t hash = 0;
    TokenId token = kNoToken;
  };
  struct Merge {
    TokenId left = kNoToken;
    TokenId right = kNoToken;
    TokenId joined = kNoToken;
    uint32_t rank = kNoRank;
  };

  /// The index of the key's entry, or of the empty one where it belongs.
  size_t entry_index(std::string_view text, uint32_t hash) const;
  size_t merge_index(TokenId left, TokenId right) const;

  TokenId find(std::string_view text) const;
  void spell(std::string_view word, std::vector<TokenId>& tokens) const;
  void merge(std::vector<TokenId>& tokens, size_t first, std::vector<uint32_t>* offsets) const;
  void merge_in_windows(std::vector<TokenId>& tokens, size_t first) const;

  BpeOptions options_;
  TokenStrings vocabulary_;
  std::array<TokenId, 256> byte_tokens_{};
  std::vector<Entry> entries_;
  std::vector<Merge> merges_;
  uint32_t merge_count_ = 0;
  /// For each two bytes, the length of the longest token that begins with them, or else 1.
  std::vector<uint32_t> longest_;
  /// Whether a word's tokens, put together, are all of its bytes that have tokens.
  bool spells_words_ = true;
  /// Tokens whose own text has been seen to merge back into them: a word cache that never fills.
  mutable std::vector<std::atomic<bool>> whole_;
};

}  // namespace treadle::tokenizer
