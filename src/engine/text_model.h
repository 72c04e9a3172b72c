#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "text/chat_template.h"
#include "text/reply_parser.h"
#include "text/tokenizer.h"

namespace treadle {

/// The text side of a checkpoint. Safe to use from many threads.
class TextModel {
 public:
  /// `end_tokens` are those of the model's configs; the tokenizer's and the reply format's join
  /// them.
  TextModel(Tokenizer tokenizer, ChatTemplate chat_template, std::span<const TokenId> end_tokens);
  static TextModel load(const std::filesystem::path& folder, std::span<const TokenId> end_tokens);

  /// The prompt for a conversation. Message text that spells a control token stays text.
  /// `reasoning_effort`, in OpenAI's words, sets the template variables that `chat` leaves unset.
  /// `limit` is that of EncodeOptions.
  std::vector<TokenId> encode_chat(ChatInput chat,
                                   const std::optional<std::string>& reasoning_effort = {},
                                   size_t limit = SIZE_MAX) const;

  const Tokenizer& tokenizer() const { return tokenizer_; }
  bool has_chat_template() const { return chat_template_.exists(); }
  const ReplyFormat& reply_format() const { return reply_format_; }
  std::optional<TokenId> bos() const { return bos_; }
  /// Sorted and distinct.
  const std::vector<TokenId>& end_tokens() const { return end_tokens_; }

 private:
  Tokenizer tokenizer_;
  ChatTemplate chat_template_;
  ReplyFormat reply_format_;
  std::vector<TokenId> end_tokens_;
  std::optional<TokenId> bos_;  ///< Set if the tokenizer or the template begins a text with it.
};

}  // namespace treadle
