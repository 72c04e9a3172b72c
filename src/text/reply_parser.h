#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace treadle {

/// How a model marks the reasoning and the tool calls in its reply. The default marks neither.
struct ReplyFormat {
  enum class Calls {
    none,
    /// gpt-oss: messages on channels, which also carry the reasoning.
    harmony,
    /// Qwen: {"name": ..., "arguments": ...} between <tool_call> and </tool_call>.
    tagged_json,
    /// Llama 3: the whole reply is {"name": ..., "parameters": ...}.
    bare_json,
    /// Mistral: [TOOL_CALLS], and a JSON array of {"name": ..., "arguments": ...}.
    listed_json,
    /// Mistral since Small 3.2: [TOOL_CALLS]NAME[ARGS]{...}, with maybe [CALL_ID]ID after the name.
    named_json,
    /// Qwen3.5 and Qwen3-Coder: <function=NAME> and <parameter=KEY> elements, between Qwen's tags.
    tagged_xml,
    /// Gemma 4: call:NAME{KEY:VALUE,...} between <|tool_call> and <tool_call|>.
    tagged_braces,
  };

  static ReplyFormat detect(const Tokenizer& tokenizer, const ChatTemplate& chat_template);

  /// Stands on both sides of a string in `tagged_braces`.
  static constexpr const char* kQuote = "<|\"|>";

  std::string_view open_think() const;
  std::string_view close_think() const;
  /// Around a call in the tagged formats.
  std::string_view open_call() const;
  std::string_view close_call() const;

  Calls calls = Calls::none;
  /// Reasoning lies between `open_think()` and `close_think()`.
  bool think_tags = false;
  /// Tokens that end a reply in this format, to be added to the checkpoint's own end tokens.
  std::vector<TokenId> end_tokens;
};

/// A piece of a reply. The text is never empty, and is whole UTF-8 characters.
struct ReplyDelta {
  enum class Kind {
    content,
    reasoning,
    /// Begins a tool call; the text is the function's whole name.
    call,
    /// More of the arguments of the call begun last.
    arguments,
  };

  Kind kind = Kind::content;
  std::string text;

  bool operator==(const ReplyDelta&) const = default;
};

struct ReplyOptions {
  /// The encoded prompt, read only while the parser is made: its end tells whether the reply begins
  /// inside a think block or a message.
  std::span<const TokenId> prompt;
  /// Whether the request offered tools. If not, text that looks like a JSON call is content.
  bool tools = false;
  /// Those tools, as in `ChatInput`. Their schemas give types to arguments that are not in JSON.
  std::shared_ptr<const nlohmann::ordered_json> schemas;
};

/// Splits one streamed reply into content, reasoning and tool calls. It accepts any tokens, end
/// tokens included, and never throws on them; no special token reaches a delta.
class ReplyParser {
 public:
  /// The tokenizer must outlive the parser.
  static std::unique_ptr<ReplyParser> create(const ReplyFormat& format, const Tokenizer& tokenizer,
                                             const ReplyOptions& options);
  virtual ~ReplyParser() = default;

  /// What these tokens add. Joined, the deltas do not depend on how the tokens are grouped.
  virtual std::vector<ReplyDelta> push(std::span<const TokenId> tokens) = 0;
  /// What was held back. Call it once, after the last token.
  virtual std::vector<ReplyDelta> finish() = 0;
};

}  // namespace treadle
