#include "text/reply_parser.h"

#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <random>

#include "text/detokenizer.h"

namespace treadle {
namespace {

using Calls = ReplyFormat::Calls;
using Kind = ReplyDelta::Kind;

const ReplyFormat kPlain;
const ReplyFormat kHarmony{Calls::harmony};
const ReplyFormat kQwen{Calls::tagged_json, true};
const ReplyFormat kLlama{Calls::bare_json};
const ReplyFormat kMistralList{Calls::listed_json};
const ReplyFormat kMistralNames{Calls::named_json, true};
const ReplyFormat kXml{Calls::tagged_xml, true};
const ReplyFormat kGemma{Calls::tagged_braces, true};

const std::vector<std::string> kMarkers = {
    "<|start|>",    "<|channel|>",      "<|message|>",   "<|end|>",    "<|call|>",
    "<|return|>",   "<|eot|>",          "<|constrain|>", "<think>",    "</think>",
    "<tool_call>",  "</tool_call>",     "[THINK]",       "[/THINK]",   "[TOOL_CALLS]",
    "[CALL_ID]",    "[ARGS]",           "<|channel>",    "<channel|>", "<|tool_call>",
    "<tool_call|>", ReplyFormat::kQuote};

/// Token N < 256 is byte N, so every character and every word is split between tokens.
const Tokenizer& tokenizer() {
  static const Tokenizer loaded = [] {
    std::vector<std::string> bytes, added;
    for (int i = 0; i < 256; ++i) bytes.push_back(fmt::format(R"("<0x{0:02X}>": {0})", i));
    for (const std::string& marker : kMarkers) {
      added.push_back(fmt::format(R"({{"id": {}, "content": {:?}, "special": {}}})",
                                  256 + added.size(), marker,
                                  marker.find('|') != marker.npos || marker[0] == '['));
    }
    const std::string json = fmt::format(
        R"({{"added_tokens": [{}], "decoder": {{"type": "ByteFallback"}},
             "model": {{"type": "BPE", "byte_fallback": true, "merges": [], "vocab": {{{}}}}}}})",
        fmt::join(added, ","), fmt::join(bytes, ","));
    return Tokenizer::parse(json);
  }();
  return loaded;
}

/// The reply as "[kind]text[kind]text...", pushed `group` tokens at a time.
std::string parse_tokens(const ReplyFormat& format, std::span<const TokenId> tokens, size_t group,
                         const ReplyOptions& options = {.tools = true}) {
  constexpr const char* kLabels[] = {"[say]", "[think]", "[call]", "[with]"};
  const auto parser = ReplyParser::create(format, tokenizer(), options);
  std::string joined;
  std::optional<Kind> last;
  const auto join = [&](const std::vector<ReplyDelta>& deltas) {
    for (const auto& [kind, text] : deltas) {
      EXPECT_FALSE(text.empty());
      EXPECT_NO_THROW(tokenizer().encode(text)) << "a delta is not whole UTF-8";
      EXPECT_TRUE(kind != Kind::arguments || last == Kind::call || last == Kind::arguments);
      if (kind != last || kind == Kind::call) joined += kLabels[static_cast<int>(kind)];
      joined += text;
      last = kind;
    }
  };
  for (size_t i = 0; i < tokens.size(); i += group) {
    join(parser->push(tokens.subspan(i, std::min(group, tokens.size() - i))));
  }
  join(parser->finish());
  return joined;
}

std::string parse(const ReplyFormat& format, std::string_view reply, std::string_view prompt = "",
                  bool tools = true) {
  static const auto schemas =
      std::make_shared<const nlohmann::ordered_json>(nlohmann::ordered_json::parse(R"([{"function":
      {"name": "f", "parameters": {"$defs": {"N": {"type": "integer"}, "L": {"$ref": "#/$defs/L"}},
       "properties": {"s": {"type": "string"}, "n": {"$ref": "#/$defs/N"}, "e": {"enum": ["1"]},
         "o": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "l": {"$ref": "#/$defs/L"}}}}}])"));
  return parse_tokens(format, tokenizer().encode(reply), 1,
                      {tokenizer().encode(prompt), tools, schemas});
}

using Cases = std::initializer_list<std::pair<std::string_view, std::string_view>>;

void expect_parses(const ReplyFormat& format, Cases cases, std::string_view prompt = "") {
  for (const auto& [reply, parsed] : cases)
    EXPECT_EQ(parse(format, reply, prompt), parsed) << reply;
}

TEST(PlainReply, IsTheTextWithoutSpecialTokens) {
  EXPECT_EQ(parse(kPlain, "\n é<|start|>😀 <think>\n<|eot|>"), "[say]\n é😀 <think>\n");
  EXPECT_EQ(parse_tokens(kPlain, std::vector<TokenId>{'a', 0xc3}, 1), "[say]a\uFFFD");
}

TEST(HarmonyReply, ReadsWellFormedMessages) {
  expect_parses(
      kHarmony,
      {{"<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>é"
        "<|return|>",
        "[think]Hm[say]é"},
       {"<|channel|>commentary to=functions.a.b <|constrain|>json<|message|>{}<|call|>",
        "[call]a.b[with]{}"},
       {" to=functions.f<|channel|>commentary json<|message|>{\"a\": 1}<|call|>",
        "[call]f[with]{\"a\": 1}"},
       {"<|channel|>analysis to=python<|constrain|>code<|message|>1<|call|>",
        "[call]python[with]1"},
       {"<|channel|>commentary<|message|>A<|end|><|start|>assistant to=functions.f<|message|>1"
        "<|end|><|start|>assistant to=functions.f<|message|><|end|>"
        "<|start|>assistant<|channel|>final<|message|>B",
        "[say]A[call]f[with]1[call]f[with]{}[say]\nB"}},
      "<|start|>user<|message|>u<|end|><|start|>assistant");
}

TEST(HarmonyReply, ReadsMalformedMessages) {
  expect_parses(
      kHarmony,
      {{"<|start|>assistant<|start|>assistant<|channel|>final<|message|>A", "[say]A"},
       {"<|channel|>commentary to=functions.f<|channel|>commentary<|message|>1", "[call]f[with]1"},
       {"<|channel|>analysis<|message|>A<|channel|>final<|message|>B<|message|>C",
        "[think]A[say]BC"},
       {"<|channel|>analysis<|message|>A<|end|>assistant<|channel|>final<|message|>B",
        "[think]A[say]B"},
       {"<|channel|>final<|message|>A<|return|>More.", "[say]A\nMore."},
       {"<|channel|>final<|message|>A<|end|>\n<|start|>user<|message|>B<|end|>", "[say]A"},
       {"<|channel|>final to=assistant<|message|>A<|eot|>", "[say]A"},
       {"No header.", "[say]No header."},
       {"<|channel|>final No message.<|return|>", "[say]No message."},
       {"<|channel|>commentary to=functions.f json{\"a\": 1}<|call|>", "[call]f[with]{\"a\": 1}"},
       {"<|channel|>commentary to=functions.get_wea", ""},
       {"<|channel|>commentary to=functions.f<|message|>{\"a", "[call]f[with]{\"a"},
       {"<|channel|>commentary to", ""},
       {"<|channel|>final <|constrain|>json", ""}},
      "<|start|>assistant");
}

TEST(HarmonyReply, CarriesOnFromThePrompt) {
  EXPECT_EQ(parse(kHarmony, " is", "<|start|>assistant<|channel|>final<|message|>It"), "[say] is");
  EXPECT_EQ(parse(kHarmony, "Hm", "<|start|>assistant<|channel|>analysis<|message|>"), "[think]Hm");
  EXPECT_EQ(parse(kHarmony, "1}", R"(<|start|>assistant to=functions.f<|message|>{"a":)"),
            R"([call]f[with]{"a":1})");
}

TEST(QwenReply, SeparatesReasoning) {
  expect_parses(kQwen, {{"<think>\nA\n\nB\n</think>\n\n  C\n<|eot|>", "[think]A\n\nB[say]  C\n"},
                        {"\n<think>\n\n</think>\n\nA", "[say]A"},
                        {"<think>\nA <tool_call>", "[think]A <tool_call>"},
                        {"A <think> and </think>", "[say]A <think> and </think>"}});
  EXPECT_EQ(parse(kQwen, "A\n</think>\n\nB", "<|start|><think>\n"), "[think]A[say]B");
  EXPECT_EQ(parse(kQwen, "A", "<|start|><think>\n\n</think>\n\n"), "[say]A");
  EXPECT_EQ(parse(kQwen, "A", "Explain <think><|end|><|start|>"), "[say]A");
}

TEST(QwenReply, ReadsCalls) {
  expect_parses(
      kQwen,
      {{"A\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": [1, {}]}}\n</tool_call>\n"
        "<tool_call>\n{\"name\": \"g\"}\n</tool_call>\n",
        "[say]A[call]f[with]{\"a\": [1, {}]}[call]g[with]{}"},
       {R"(<tool_call>{"arguments": {"name": "}\"\\"}, "name": "\u00e9"}</tool_call>B)",
        R"([call]é[with]{"name": "}\"\\"}[say]B)"},
       {R"(<tool_call>{"name": "f", "arguments": "{\"a\": 1}"})", R"([call]f[with]{"a": 1})"},
       {R"(<tool_call>{"name": "f", "arguments": {"a": "</tool_call>"}</tool_call>)",
        R"([call]f[with]{"a": "</tool_call>"})"},
       {R"(<tool_call>{"name": "f", "arguments": {"a": "cut)", R"([call]f[with]{"a": "cut)"},
       {R"(<tool_call>{"name": "cu)", R"([say]{"name": "cu)"},
       {"<tool_call>\né?</tool_call>", "[say]é?"}});
  EXPECT_EQ(parse(kQwen, "<tool_call>{}</tool_call>", "", false), "[say]<tool_call>{}</tool_call>");
}

TEST(LlamaReply, TellsCallsFromAnswers) {
  constexpr std::string_view kCall = R"({"name": "f", "parameters": {"a": 1}})";
  EXPECT_EQ(parse(kLlama, fmt::format("<|start|>{0}; {0}<|eot|>", kCall)),
            R"([call]f[with]{"a": 1}[call]f[with]{"a": 1})");
  EXPECT_EQ(parse(kLlama, R"( {"type": "function", "name": "f", "arguments": {}})"),
            "[call]f[with]{}");
  EXPECT_EQ(parse(kLlama, kCall, "", false), fmt::format("[say]{}", kCall));
  for (const std::string_view answer :
       {R"({"name": "Bob"})", R"({"name": "Bob", "age": 3, "parameters": {}})", " é", "{é}", "{",
        R"(Call {"name": "f", "parameters": {}})"}) {
    EXPECT_EQ(parse(kLlama, answer), fmt::format("[say]{}", answer));
  }
}

TEST(MistralReply, ReadsAListOfCalls) {
  expect_parses(
      kMistralList,
      {{R"(A[TOOL_CALLS] [{"name": "f", "arguments": {"a": [1]}, "id": "x"}, {"name": "g"}]<|eot|>)",
        R"([say]A[call]f[with]{"a": [1]}[call]g[with]{})"},
       {R"([TOOL_CALLS][{"name": "f", "arguments": {}}] Done.)", "[call]f[with]{}[say]Done."},
       {R"([TOOL_CALLS][{"name": "f", "arguments": {"a)", R"([call]f[with]{"a)"},
       {R"([{"name": "f", "arguments": {}}])", R"([say][{"name": "f", "arguments": {}}])"}});
}

TEST(MistralReply, ReadsReasoningAndNamedCalls) {
  expect_parses(kMistralNames,
                {{R"([THINK]A[/THINK]B[TOOL_CALLS]f[ARGS]{"a": {}}[TOOL_CALLS]g[ARGS]{}<|eot|>)",
                  R"([think]A[say]B[call]f[with]{"a": {}}[call]g[with]{})"},
                 {"[TOOL_CALLS]é[CALL_ID]123456789[ARGS]{}", "[call]é[with]{}"},
                 {"[TOOL_CALLS]cu", "[say]cu"}});
}

TEST(XmlReply, GivesParametersTheTypesOfTheirSchemas) {
  for (const auto& [key, value, json] : std::initializer_list<std::array<const char*, 3>>{
           {"s", "12", R"("12")"},
           {"s", "", R"("")"},
           {"s", "\n é\"\\\t<a></param>\n</function>\n",
            R"("\n é\"\\\t<a></param>\n</function>\n")"},
           {"s", "<think></tool_call>", R"("<think></tool_call>")"},
           {"e", "1", R"("1")"},
           {"n", " 12", "12"},
           {"n", "twelve", R"("twelve")"},
           {"o", "None", "null"},
           {"o", "12", R"("12")"},
           {"l", R"([1, {"a": "b"}])", R"([1, {"a": "b"}])"},
           {"other", "True", "true"},
           {"other", "{broken", R"("{broken")"}}) {
    EXPECT_EQ(parse(kXml, fmt::format("<tool_call>\n<function=f>\n<parameter={}>\n{}\n</"
                                      "parameter>\n</function>\n</tool_call>",
                                      key, value)),
              fmt::format(R"([call]f[with]{{"{}": {}}})", key, json));
  }
}

TEST(XmlReply, ReadsCallsThatAreWellFormedOrNot) {
  expect_parses(
      kXml,
      {{"Hm\n</think>\n\nSo.\n\n<tool_call>\n<function=g>\n</function>\n</"
        "tool_call>\n<tool_call><function=f><parameter=s>a</parameter><parameter=n>1</parameter></"
        "function></tool_call>",
        R"([think]Hm[say]So.[call]g[with]{}[call]f[with]{"s": "a", "n": 1})"},
       {"Hm\n<tool_call>\n<function=g>\n</tool_call>\nSo.", "[think]Hm[call]g[with]{}[say]So."},
       {"Use <tool_call> here</think>So.", "[think]Use  here[say]So."},
       {"</think><tool_call>\n<function=f>\n<parameter=s>\na\n</function>\n</tool_call>",
        R"([call]f[with]{"s": "a"})"},
       {"</think><tool_call>\n<function=f>\n<parameter=s>\na\n</par",
        R"([call]f[with]{"s": "a\n</par)"},
       {"</think><tool_call>\n<function=f", "[say]<function=f"},
       {"</think><tool_call>é</tool_call>", "[say]é"}},
      "<think>\n");
}

TEST(GemmaReply, ReadsChannels) {
  expect_parses(kGemma,
                {{"<|channel>thought\nHm\n<channel|>So.<|eot|>", "[think]Hm[say]So."},
                 {"<|channel>thought\n<channel|>thought", "[say]thought"},
                 {"<|channel>this<channel|>A<|channel>thought\nB", "[think]this[say]A[think]B"}});
  expect_parses(kGemma, {{"thought\n<channel|>So.", "[think]thought[say]So."}},
                "<|channel>thought\n");
  expect_parses(kGemma, {{"So.", "[say]So."}}, "<|channel>thought\n<channel|>");
}

TEST(GemmaReply, TurnsCallsIntoJson) {
  expect_parses(
      kGemma,
      {{R"(A<|tool_call>call:a.b:c{k:<|"|>é, "}\<|"|>,n:[-1.5,true,{}],o:{<|"|>a:b<|"|>:null}}<tool_call|><|tool_call>call:g{}<tool_call|>)",
        R"([say]A[call]a.b:c[with]{"k": "é, \"}\\", "n": [-1.5, true, {}], "o": {"a:b": null}}[call]g[with]{})"},
       {R"(<|tool_call>call:f{ "a": "x, y", u: http://a b, p: None, last,}<tool_call|>)",
        R"([call]f[with]{"a": "x, y", "u": "http://a b", "p": null, "last": null})"},
       {"<|channel>thought\nHm<|tool_call>call:f{a:[1<tool_call|>",
        R"([think]Hm[call]f[with]{"a": [1]})"},
       {R"(<|tool_call>call:f{a:<|"|>cut)", R"([call]f[with]{"a": "cut)"},
       {"<|tool_call>none<tool_call|>", "[say]none"}});
}

TEST(AnyReply, StreamsWithoutWaitingForTheEnd) {
  const auto last_delta = [](const ReplyFormat& format, std::string_view reply) {
    const auto deltas =
        ReplyParser::create(format, tokenizer(), {.tools = true})->push(tokenizer().encode(reply));
    return deltas.empty() ? "" : deltas.back().text;
  };
  EXPECT_EQ(last_delta(kQwen, R"(<tool_call>{"name": "f", "arguments": {"a)"), R"({"a)");
  EXPECT_EQ(last_delta(kLlama, R"({"name": "f", "parameters": {"a)"), R"({"a)");
  EXPECT_EQ(last_delta(kLlama, R"({"age": 3)"), R"({"age": 3)");
  EXPECT_EQ(last_delta(kGemma, R"(<|tool_call>call:f{a:<|"|>b)"), R"({"a": "b)");
  const auto tools = std::make_shared<const nlohmann::ordered_json>(nlohmann::ordered_json::parse(
      R"([{"function": {"name": "f", "parameters": {"additionalProperties": {"type": "string"}}}}])"));
  EXPECT_EQ(ReplyParser::create(kXml, tokenizer(), {{}, true, tools})
                ->push(tokenizer().encode("<tool_call><function=f><parameter=a>\nb\n</"))
                .back()
                .text,
            R"({"a": "b)");
  EXPECT_EQ(last_delta(kHarmony, "Hello"), "Hello");
}

TEST(AnyReply, RandomTokensParseTheSameInAnyGrouping) {
  std::vector<std::string> pieces = {"assistant",
                                     "analysis",
                                     "final",
                                     " to=",
                                     "functions.f",
                                     "é",
                                     R"({"name": "f", )",
                                     R"("arguments": )",
                                     "{",
                                     "}",
                                     "\"",
                                     "\\",
                                     ":",
                                     ",",
                                     "\n",
                                     " ",
                                     "😀",
                                     "[",
                                     "thought",
                                     "<tool_call><function=f>",
                                     "<parameter=a>",
                                     "</parameter>",
                                     "</function>",
                                     "<|tool_call>call:f{"};
  pieces.insert(pieces.end(), kMarkers.begin(), kMarkers.end());
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 3000; ++trial) {
    std::vector<TokenId> tokens;
    for (int count = random() % 24; count > 0; --count) {
      const std::vector<TokenId> piece = tokenizer().encode(pieces[random() % pieces.size()]);
      tokens.insert(tokens.end(), piece.begin(), piece.end());
      // A stray byte, or an id that the vocabulary lacks.
      if (random() % 16 == 0) tokens.push_back(128 + random() % 160);
    }
    for (const ReplyFormat& format :
         {kPlain, kHarmony, kQwen, kLlama, kMistralList, kMistralNames, kXml, kGemma}) {
      const std::string whole = parse_tokens(format, tokens, tokens.size());
      ASSERT_EQ(parse_tokens(format, tokens, 1), whole);
      ASSERT_EQ(parse_tokens(format, tokens, 2 + random() % 5), whole);
      ASSERT_EQ(whole.find("<|"), std::string::npos) << decode(tokenizer(), tokens);
    }
  }
}

}  // namespace
}  // namespace treadle
