#pragma once

#include <utility>

#include "text/detokenizer.h"
#include "text/reply_parser.h"

namespace treadle {

/// Collects deltas, joining neighbours of one kind.
class Deltas {
 public:
  void add(ReplyDelta::Kind kind, std::string_view text);
  std::vector<ReplyDelta> take() { return std::exchange(deltas_, {}); }
  /// Whether anything was ever added.
  bool begun() const { return begun_; }

 private:
  std::vector<ReplyDelta> deltas_;
  bool begun_ = false;
};

/// Turns a reply into text and markers, a token at a time. Markers are told by their ids, so text
/// that spells one stays text.
class TokenParser : public ReplyParser {
 public:
  std::vector<ReplyDelta> push(std::span<const TokenId> tokens) final;
  std::vector<ReplyDelta> finish() final;

 protected:
  static constexpr TokenId kNoToken = -1;

  explicit TokenParser(const Tokenizer& tokenizer);

  /// The id of an added token, which is a marker from now on as special tokens are, or kNoToken.
  TokenId marker(std::string_view text);

  /// The text is whole characters, and is not empty.
  virtual void on_text(std::string_view text) = 0;
  virtual void on_marker(TokenId token) = 0;
  virtual void on_finish() = 0;

  const Tokenizer& tokenizer_;
  Deltas out_;

 private:
  void pass_text(const std::string& text);

  Detokenizer detokenizer_;
  std::vector<TokenId> markers_;
};

std::unique_ptr<ReplyParser> make_harmony_parser(const Tokenizer& tokenizer,
                                                 const ReplyOptions& options);
/// For every other format.
std::unique_ptr<ReplyParser> make_tag_parser(const ReplyFormat& format, const Tokenizer& tokenizer,
                                             const ReplyOptions& options);

}  // namespace treadle
