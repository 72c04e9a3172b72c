#include "text/reply_parser.h"

#include <algorithm>

#include "text/reply/token_parser.h"

namespace treadle {

ReplyFormat ReplyFormat::detect(const Tokenizer& tokenizer, const ChatTemplate& chat_template) {
  using Names = std::initializer_list<std::string_view>;
  const auto has = [&](Names names) {
    return std::ranges::all_of(names, [&](auto name) { return !!tokenizer.find_added(name); });
  };
  ReplyFormat format;
  const auto end_with = [&](Names names) {
    for (const std::string_view name : names) {
      if (const auto token = tokenizer.find_added(name)) format.end_tokens.push_back(*token);
    }
  };
  if (has({"<|start|>", "<|channel|>", "<|message|>"}) && chat_template.mentions("<|channel|>")) {
    format.calls = Calls::harmony;
    end_with({"<|return|>", "<|call|>"});
  } else if (has({"<tool_call>", "</tool_call>"}) && chat_template.mentions("<tool_call>")) {
    format.calls = chat_template.mentions("<function=") ? Calls::tagged_xml : Calls::tagged_json;
  } else if (has({"<|tool_call>", "<tool_call|>", kQuote}) &&
             chat_template.mentions("<|channel>")) {
    format.calls = Calls::tagged_braces;
    end_with({"<turn|>", "<|tool_response>"});
  } else if (has({"[TOOL_CALLS]"}) && chat_template.mentions("[TOOL_CALLS]")) {
    const bool named = has({"[ARGS]"}) && chat_template.mentions("[ARGS]");
    format.calls = named ? Calls::named_json : Calls::listed_json;
  } else if (chat_template.mentions("<|eot_id|>") && chat_template.mentions("\"parameters\"")) {
    format.calls = Calls::bare_json;
    end_with({"<|eot_id|>", "<|eom_id|>"});
  }
  if (chat_template.mentions("<end_of_turn>")) end_with({"<end_of_turn>"});
  format.think_tags = has({format.open_think(), format.close_think()});
  return format;
}

std::string_view ReplyFormat::open_think() const {
  if (calls == Calls::tagged_braces) return "<|channel>";
  return calls == Calls::named_json ? "[THINK]" : "<think>";
}

std::string_view ReplyFormat::close_think() const {
  if (calls == Calls::tagged_braces) return "<channel|>";
  return calls == Calls::named_json ? "[/THINK]" : "</think>";
}

std::string_view ReplyFormat::open_call() const {
  return calls == Calls::tagged_braces ? "<|tool_call>" : "<tool_call>";
}

std::string_view ReplyFormat::close_call() const {
  return calls == Calls::tagged_braces ? "<tool_call|>" : "</tool_call>";
}

std::unique_ptr<ReplyParser> ReplyParser::create(const ReplyFormat& format,
                                                 const Tokenizer& tokenizer,
                                                 const ReplyOptions& options) {
  return format.calls == ReplyFormat::Calls::harmony ? make_harmony_parser(tokenizer, options)
                                                     : make_tag_parser(format, tokenizer, options);
}

}  // namespace treadle
