#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/text_model.h"
#include "schedule/request.h"
#include "text/detokenizer.h"
#include "text/stop_strings.h"

namespace treadle {

/// A stretch of one choice's reply. The whole reply is its stretches, appended in order.
struct Reply {
  int choice = 0;
  /// Neighbours differ in kind, except that each call has a delta of its own.
  std::vector<ReplyDelta> deltas;
  /// The tokens behind the deltas, and how the reply ended. Tokens after a stop string are cut.
  Update update;
  std::optional<std::string> stop_string;  ///< The one that ended the reply.
  int reasoning_tokens = 0;  ///< Those behind the reasoning, with the markers that open it.

  void append(ReplyDelta delta);
  void append(Reply later);
  /// The deltas of one kind, joined.
  std::string text(ReplyDelta::Kind kind = ReplyDelta::Kind::content) const;
  /// Why the reply broke off, if it did.
  std::optional<std::string> failure() const;
};

/// Adds to `update` what `later` gained.
void append(Update& update, Update later);

/// How generated tokens become text.
struct ReplySettings {
  /// Split the reply into reasoning, answer and tool calls. Otherwise all of it is the answer.
  bool chat = false;
  bool tools = false;          ///< The prompt offers tools.
  bool parallel_calls = true;  ///< Otherwise the reply ends where a second call would begin.
  bool include_reasoning = true;
  bool skip_special_tokens = true;  ///< A chat reply never has any.
  std::vector<std::string> stop;    ///< Sought in the answer only.
  bool include_stop = false;        ///< Keep the stop string, or the stop token's text.
  std::shared_ptr<const nlohmann::ordered_json> schemas;  ///< As in `ReplyOptions`.
};

/// Turns one choice's updates into text. The model and the settings must outlive it.
class ReplyDecoder {
 public:
  /// `stops` is made from `settings.stop`, and is not sought in the first `min_tokens` tokens.
  ReplyDecoder(const TextModel& model, const ReplySettings& settings, StopStrings stops,
               std::span<const TokenId> prompt, int min_tokens);

  /// The reply may finish before the engine's request does; push nothing more once it has.
  Reply push(Update update);

 private:
  void read(TokenId token, Reply& reply);
  void flush(Reply& reply);
  void emit(ReplyDelta delta, Reply& reply);

  const ReplySettings& settings_;
  std::unique_ptr<ReplyParser> parser_;  ///< For chat.
  Detokenizer detokenizer_;              ///< For the rest.
  StopStrings stops_;
  int min_tokens_;
  int tokens_ = 0;
  int attributed_tokens_ = 0;  ///< Up to the last one that gave a delta.
  int calls_ = 0;
  bool stopped_ = false;
};

}  // namespace treadle
