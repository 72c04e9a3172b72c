#pragma once

#include <span>
#include <string>

#include "text/tokenizer.h"

namespace treadle {

struct DecodeOptions {
  bool skip_special_tokens = false;
  /// The tokens follow other text, as a completion follows its prompt. SentencePiece vocabularies
  /// then keep the leading space that they drop from the start of a text.
  bool continues_text = false;
};

/// Turns tokens into valid UTF-8 as they arrive; the pieces joined equal `decode` of them all.
/// Bytes that form no character become U+FFFD. The tokenizer must outlive this.
class Detokenizer {
 public:
  explicit Detokenizer(const Tokenizer& tokenizer, const DecodeOptions& options = {});

  /// The text that `token` completes. An unfinished character is held back.
  std::string push(TokenId token);
  /// Gives up on an unfinished character: returns its U+FFFD, or nothing. More tokens may follow.
  std::string finish();

 private:
  const Tokenizer* tokenizer_;
  bool skip_special_tokens_;
  bool drop_space_;
  std::string held_;
};

std::string decode(const Tokenizer& tokenizer, std::span<const TokenId> tokens,
                   const DecodeOptions& options = {});

}  // namespace treadle
