#include "text/grammar/reply_rules.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "text/grammar/json_rules.h"
#include "text/grammar/pattern.h"
#include "text/grammar/xml_rules.h"

namespace treadle::grammar {
namespace {

using Answer = Constraint::Answer;
using Calls = ReplyFormat::Calls;

class Builder {
 public:
  Builder(const Tokenizer& tokenizer, const ReplyFormat& format,
          std::span<const TokenId> end_tokens, const Constraint& constraint)
      : tokenizer_(tokenizer),
        format_(format),
        constraint_(constraint),
        end_(rules_.recursive([&](Symbol self) {
          const Symbol one = rules_.tokens(end_tokens);
          return Alternatives{{one}, {one, self}};
        })) {}

  std::string print() {
    if (!constraint_.chat) return rules_.print(rules_.rule({answer()}));
    const Symbol reply = after_reasoning();
    if (!format_.think_tags || format_.calls == Calls::harmony) return rules_.print(reply);
    const Sequence thought = Sequence{marker(format_.open_think())} +
                             prose({marker(format_.close_think()), padded({reply})});
    return rules_.print(rules_.rule({{reply}, thought}));
  }

 private:
  Symbol after_reasoning() {
    switch (format_.calls) {
      case Calls::harmony:
        return harmony();
      case Calls::tagged_json:
        return answer_or(tagged(json_call("arguments")));
      case Calls::tagged_xml:
        return answer_or(tagged(xml_call()));
      case Calls::tagged_braces:
        return answer_or(
            tagged(call([&](const std::string& name) { return Sequence{text("call:" + name)}; })));
      case Calls::listed_json:
        return answer_or(listed());
      case Calls::named_json:
        return answer_or(named());
      default:
        return bare(format_.calls);
    }
  }

  /// The answer and the end of the reply.
  Sequence answer() {
    if (constraint_.call_required) return {rules_.rule({})};
    switch (constraint_.answer) {
      case Answer::json_object:
        return {json_rules(rules_, "true", true), end_};
      case Answer::json_schema:
        return {satisfiable(json_rules(rules_, constraint_.source, false)), end_};
      case Answer::regex:
        return {satisfiable(spell(rules_, parse_regex(constraint_.source, Match::whole), {end_}))};
      case Answer::grammar:
        return {satisfiable(spell(rules_, parse_gbnf(constraint_.source), {end_}))};
      case Answer::choice: {
        Alternatives choices;
        for (const std::string& choice : constraint_.choices) choices.push_back({text(choice)});
        return {satisfiable(rules_.rule(std::move(choices))), end_};
      }
      default:
        return prose({end_});
    }
  }

  /// A call to any of the tools. `header` gives what comes before the arguments.
  Symbol call(const std::function<Sequence(const std::string& name)>& header) {
    Alternatives calls;
    for (const Constraint::Tool& tool : constraint_.tools) {
      calls.push_back(header(tool.name) + Sequence{arguments(tool)});
    }
    return rules_.rule(std::move(calls));
  }

  Symbol arguments(const Constraint::Tool& tool) {
    if (!tool.parameters) {
      return rules_.named("any arguments", [&](Symbol) { return Alternatives{{object("true")}}; });
    }
    const auto error_prefix = fmt::format("in the parameters of the tool {:.64}: ", tool.name);
    try {
      return satisfiable(object(*tool.parameters), error_prefix);
    } catch (const InvalidArgument& error) {
      fail<InvalidArgument>("{}{}", error_prefix, error.what());
    }
  }

  /// An object in the notation of the format's calls.
  Symbol object(std::string_view schema) {
    if (format_.calls == Calls::tagged_xml) return xml_rules(rules_, schema);
    if (format_.calls != Calls::tagged_braces) return json_rules(rules_, schema, true);
    return json_rules(rules_, schema, true, marker(ReplyFormat::kQuote));
  }

  Symbol xml_call() {
    const Symbol start = call([&](const std::string& name) {
      return Sequence{text(fmt::format("<function={}>\n", name))};
    });
    return rules_.rule({{start, text("</function>")}});
  }

  Symbol json_call(std::string_view arguments_key) {
    const Symbol start = call([&](const std::string& name) {
      const std::string quoted = nlohmann::json(name).dump();
      return Sequence{text(fmt::format(R"({{"name": {}, "{}": )", quoted, arguments_key))};
    });
    return rules_.rule({{start, text("}")}});
  }

  /// Any messages of reasoning or commentary, and then the answer or one call.
  Symbol harmony() {
    const Symbol channel = marker("<|channel|>");
    const Symbol message = marker("<|message|>");
    const Sequence constrain{marker("<|constrain|>"), text("json")};
    const Symbol type =
        rules_.rule({{}, {text(" json")}, constrain, Sequence{text(" ")} + constrain});
    const Symbol calls = call([&](const std::string& name) {
      const Symbol to = text(" to=functions." + name);
      const Symbol commentary = text("commentary");
      return Sequence{
          rules_.rule({{channel, commentary, to, type}, {to, channel, commentary, type}}), message};
    });
    return rules_.recursive([&](Symbol self) {
      const Sequence aside =
          prose({marker("<|end|>"), marker("<|start|>"), text("assistant"), self});
      Alternatives all{Sequence{channel, text("analysis"), message} + aside,
                       Sequence{channel, text("final"), type, message} + answer(),
                       {calls, end_}};
      if (may_chat()) all.push_back(Sequence{channel, text("commentary"), message} + aside);
      return all;
    });
  }

  Symbol tagged(Symbol inside) {
    const auto then = [&](Symbol next) {
      return format_.calls == Calls::tagged_braces ? next : padded({next});
    };
    const Symbol one = rules_.rule(
        {{marker(format_.open_call()), then(inside), then(marker(format_.close_call()))}});
    return rules_.recursive([&](Symbol self) {
      Alternatives all{{one, then(end_)}};
      if (constraint_.parallel_calls) all.push_back({one, then(self)});
      return all;
    });
  }

  Symbol listed() {
    const Symbol one = json_call("arguments");
    const Symbol items = rules_.recursive([&](Symbol self) {
      Alternatives all{{one, text("]"), end_}};
      if (constraint_.parallel_calls) all.push_back({one, text(", "), self});
      return all;
    });
    return rules_.rule({{marker("[TOOL_CALLS]"), rules_.optional({text(" ")}), text("["), items}});
  }

  Symbol named() {
    const Symbol id =
        rules_.optional(Sequence{marker("[CALL_ID]")} +
                        spell(rules_, parse_regex("[a-zA-Z0-9]{9}", Match::whole), {}));
    const Symbol one = call([&](const std::string& name) {
      return Sequence{marker("[TOOL_CALLS]"), text(name), id, marker("[ARGS]")};
    });
    return rules_.recursive([&](Symbol self) {
      Alternatives all{{one, end_}};
      if (constraint_.parallel_calls) all.push_back({one, self});
      return all;
    });
  }

  /// For calls that begin with a marker, and so may follow free text.
  Symbol answer_or(Symbol calls) {
    if (may_chat()) return rules_.rule({prose({rules_.rule({{calls}, {end_}})})});
    return rules_.rule({answer(), {calls}});
  }

  /// The reply is one call in JSON, or the answer. A model with no format of its own for calls
  /// makes one only if it must.
  Symbol bare(Calls format) {
    if (constraint_.tools.empty() || (format == Calls::none && !constraint_.call_required)) {
      return rules_.rule({answer()});
    }
    const Symbol one = json_call(format == Calls::none ? "arguments" : "parameters");
    const Sequence calls{rules_.optional({marker("<|python_tag|>")}), one, end_};
    if (!may_chat()) return rules_.rule({answer(), calls});
    // Free text must not look like a call.
    return rules_.rule(
        {Sequence{rules_.chars(~CharSet::of(U"{ \n\r\t"))} + answer(), calls, {end_}});
  }

  bool may_chat() const { return constraint_.answer == Answer::any && !constraint_.call_required; }

  Sequence prose(Sequence next) {
    return spell(rules_, Pattern::repeat(Pattern::of(CharSet::all())), std::move(next));
  }

  /// After the line breaks that go with a tag.
  Symbol padded(const Sequence& next) {
    return rules_.rule({next, Sequence{text("\n")} + next, Sequence{text("\n\n")} + next});
  }

  Symbol satisfiable(Symbol symbol, std::string error_prefix = {}) {
    rules_.require_match(symbol, std::move(error_prefix));
    return symbol;
  }
  Symbol satisfiable(Sequence sequence) { return satisfiable(rules_.rule({std::move(sequence)})); }

  /// Matches nothing if the vocabulary lacks it.
  Symbol marker(std::string_view name) {
    const std::optional<TokenId> token = tokenizer_.find_added(name);
    return token ? rules_.tokens({&*token, 1}) : rules_.rule({});
  }

  Symbol text(std::string_view text) { return rules_.text(text); }

  const Tokenizer& tokenizer_;
  const ReplyFormat& format_;
  const Constraint& constraint_;
  Rules rules_;
  Symbol end_;
};

}  // namespace

ReplyRules::ReplyRules(const Tokenizer& tokenizer, ReplyFormat format,
                       std::vector<TokenId> end_tokens)
    : tokenizer_(tokenizer), format_(std::move(format)), end_tokens_(std::move(end_tokens)) {}

std::vector<TokenId> ReplyRules::markers() const {
  std::vector<TokenId> markers = end_tokens_;
  for (const char* name :
       {"<think>",    "</think>",    "<tool_call>",   "</tool_call>", "<|python_tag|>",
        "<|start|>",  "<|channel|>", "<|constrain|>", "<|message|>",  "<|end|>",
        "[THINK]",    "[/THINK]",    "[TOOL_CALLS]",  "[CALL_ID]",    "[ARGS]",
        "<|channel>", "<channel|>",  "<|tool_call>",  "<tool_call|>", ReplyFormat::kQuote}) {
    if (const auto token = tokenizer_.find_added(name)) markers.push_back(*token);
  }
  return markers;
}

std::string ReplyRules::print(const Constraint& constraint) const {
  if (end_tokens_.empty()) fail<InvalidArgument>("the model has no token that ends a reply");
  return Builder(tokenizer_, format_, end_tokens_, constraint).print();
}

Opening ReplyRules::written_by(std::span<const TokenId> prompt) const {
  if (!format_.think_tags || format_.calls == Calls::harmony) return {};
  const TokenId open = *tokenizer_.find_added(format_.open_think());
  const TokenId close = *tokenizer_.find_added(format_.close_think());
  for (const TokenId token : prompt | std::views::reverse) {
    if (token == open) return {.markers = {open}};
    if (token == close) return {.markers = {open, close}, .then = "\n\n"};
    if (tokenizer_.is_control(token)) break;
  }
  return {};
}

}  // namespace treadle::grammar
