#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "treadle/types.h"

namespace treadle {

/// Bytes [begin, end) of a text.
struct TextRange {
  size_t begin = 0;
  size_t end = 0;
  /// In `EncodeOptions::plain`: chat tags are encoded as text too.
  bool is_literal = false;
};

struct EncodeOptions {
  /// Apply the post-processor, which adds BOS for models that have one.
  bool add_special_tokens = false;
  /// Sorted, disjoint ranges that came from a user: a control token that overlaps one is encoded as
  /// text. Control tokens are the special tokens and the added tokens spelled `<|...|>`. Chat
  /// tags, such as `<think>`, match except in a range with `is_literal`. Other added tokens, such
  /// as runs of spaces, match anywhere.
  std::span<const TextRange> plain;
  /// Encoding throws TooManyTokens as soon as it is sure to give more tokens than this.
  size_t limit = SIZE_MAX;
};

class TooManyTokens : public InvalidArgument {
 public:
  TooManyTokens(size_t at_least, size_t limit);

  size_t at_least;
};

/// What decoding does besides joining the tokens' bytes. Both are SentencePiece's habits.
struct DecodeRules {
  bool drop_leading_space = false;
  /// A broken character gives one U+FFFD for each of its bytes, not one in all.
  bool replace_each_byte = false;
};

/// A Hugging Face tokenizer.json. Safe to use from many threads.
class Tokenizer {
 public:
  static Tokenizer load(const std::filesystem::path& tokenizer_json);
  /// From the text of a tokenizer.json.
  static Tokenizer parse(std::string_view json);

  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  /// Throws InvalidArgument unless `text` is valid UTF-8.
  std::vector<TokenId> encode(std::string_view text, const EncodeOptions& options = {}) const;

  /// One more than the largest id.
  int size() const;
  /// What a token stands for, which need not be whole UTF-8 characters. Empty if the id is unused.
  std::string_view bytes(TokenId token) const;
  bool is_special(TokenId token) const;
  /// Whether `token` is a control token, as `EncodeOptions::plain` defines it.
  bool is_control(TokenId token) const;
  DecodeRules decode_rules() const;
  /// The id of an added token, special or not.
  std::optional<TokenId> find_added(std::string_view content) const;

 private:
  struct State;
  explicit Tokenizer(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

}  // namespace treadle
