// Masks, reply formats and refusals. test_grammar.py holds schemas and regular expressions to
// independent validators.

#include <gmock/gmock.h>

#include <thread>

#include "grammar/vocabulary.h"
#include "support/reply.h"
#include "support/test_executor.h"

namespace treadle::test {
namespace {

using Answer = Constraint::Answer;
using Calls = ReplyFormat::Calls;
using Kind = ReplyDelta::Kind;
using testing::AnyOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::MatchesRegex;
using testing::ThrowsMessage;

constexpr const char* kSchema = R"({"type": "object", "required": ["n"], "properties":
    {"n": {"type": "integer", "minimum": 1, "maximum": 9}}})";
constexpr const char* kValid = R"(\{\s*"n": ?[1-9]\s*\})";

std::shared_ptr<const Grammar> compile(const Constraint& constraint, ReplyFormat format = {}) {
  return GrammarCompiler(vocabulary(), std::move(format), {end_token()}).compile(constraint);
}

bool accepts(const Constraint& constraint, std::string_view text) {
  return Walk(*compile(constraint)).accepts(text);
}

auto refused(const char* cause) { return ThrowsMessage<InvalidArgument>(HasSubstr(cause)); }
auto compiling(Answer answer, std::string source) {
  return [constraint = Constraint{answer, std::move(source)}] { compile(constraint); };
}

TEST(Mask, AllowsATokenExactlyIfItAllowsItsBytes) {
  std::mt19937 random(1);
  for (const Constraint& constraint : std::initializer_list<Constraint>{
           {Answer::json_object},
           {Answer::json_schema, R"({"items": {"minLength": 3, "maxLength": 40}, "minItems": 2})"},
           {Answer::json_schema, R"({"items": {"minLength": 30}, "minItems": 2})"},
           {Answer::json_schema, R"({"items": {"minLength": 33, "maxLength": 34}, "minItems": 2})"},
           {Answer::regex, R"([a-z]{2,40}-[a-z]{22}1[^"]{0,30}",)"},
           {Answer::grammar, "root ::= w (\" \" root)?\nw ::= [a-c]+ | \"[\" root? \"]\""}}) {
    SCOPED_TRACE(constraint.source);
    const auto grammar = compile(constraint);
    for (int round = 0; round < 4; ++round) {
      Walk walk(*grammar);
      do {
        const std::vector<TokenId> allowed = walk.allowed();
        for (TokenId token = 256; token < end_token(); ++token) {
          std::vector<TokenId> bytes;
          for (const uint8_t byte : vocabulary().bytes(token)) bytes.push_back(byte);
          ASSERT_EQ(std::ranges::binary_search(allowed, token), !walk.allowed(bytes).empty())
              << vocabulary().bytes(token) << " after " << walk.text();
        }
        // Trying drafts leaves no trace.
        ASSERT_EQ(walk.allowed(), allowed);
      } while (walk.step(random) && walk.tokens.size() < 80);
    }
  }
}

TEST(Mask, AfterTheEndAllowsOnlyTheEnd) {
  Walk walk(*compile({.answer = Answer::choice, .choices = {"a"}}));
  ASSERT_TRUE(walk.accepts("a"));
  EXPECT_THAT(walk.allowed(), ElementsAre(end_token()));
}

TEST(Mask, GivesTheSameTextWithDraftsAsWithout) {
  const Constraint constraint{Answer::regex, R"(([ab]{1,3}, (true|null)\n){20})"};
  const auto grammar = compile(constraint);
  std::vector<std::vector<TokenId>> texts;
  for (const bool drafts : {false, true}) {
    Engine engine(
        std::make_unique<TestExecutor>(TestExecutorOptions{.vocabulary = vocabulary().size()}),
        {.lookup_speculation = drafts, .draft_costs = {.verify = 0.01F}});
    const Request request{.prompt = {1},
                          .sampling = {.seed = 1, .stop_tokens = {end_token()}},
                          .mask = grammar->start({})};
    Walk walk(*grammar);
    walk.tokens = texts.emplace_back(run_all(engine, {request})[0].tokens);
    EXPECT_TRUE(accepts(constraint, walk.text())) << walk.text();
    const EngineStats stats = engine.stats();
    EXPECT_EQ(stats.accepted_tokens > 0, drafts);
    EXPECT_EQ(stats.drafted_tokens > stats.accepted_tokens, drafts);
  }
  EXPECT_EQ(texts[0], texts[1]);
}

TEST(Choice, IsPlainText) {
  const Constraint choice{.answer = Answer::choice, .choices = {"a|b", "\"é\\\n", ""}};
  for (const std::string& text : choice.choices) EXPECT_TRUE(accepts(choice, text));
  EXPECT_FALSE(accepts(choice, "a"));
  EXPECT_THAT([] { compile({Answer::choice}); }, refused("no text satisfies"));
}

TEST(Gbnf, FollowsRecursionCommentsAndRepeats) {
  const Constraint sums{Answer::grammar, R"gbnf(
      root ::= sum "=" digit{1,2}  # No spaces.
      sum ::= sum [-+] term
            | term
      term ::= digit+ | "(" sum ")" | "\u00e9"
      digit ::= [0-9])gbnf"};
  EXPECT_TRUE(accepts(sums, "1+(23-(é))=45"));
  EXPECT_FALSE(accepts(sums, "1+(2=3"));
  EXPECT_FALSE(accepts(sums, "1=234"));
}

TEST(JsonObject, BoundsWhiteSpaceAndDigits) {
  const Constraint object{Answer::json_object};
  EXPECT_TRUE(accepts(object, "{\n  \"a\": [1.5e3, null],\n  \"\\u00e9\":{}\n}"));
  EXPECT_FALSE(accepts(object, "[]"));
  EXPECT_FALSE(accepts(object, "{\n" + std::string(33, ' ') + "}"));
  EXPECT_FALSE(accepts(object, "{\n\n}"));
  EXPECT_FALSE(accepts(object, "{\"a\":" + std::string(20, '1') + "}"));
  EXPECT_FALSE(accepts(object, "{\"a\":0." + std::string(20, '1') + "}"));
}

TEST(JsonSchema, BoundsAnInt32) {
  const Constraint int32{Answer::json_schema, R"({"type": "integer", "format": "int32"})"};
  EXPECT_TRUE(accepts(int32, "-2147483648"));
  EXPECT_FALSE(accepts(int32, "2147483648"));
}

TEST(Refusals, NameTheCause) {
  EXPECT_THAT(compiling(Answer::json_schema, "{"), refused("not valid JSON"));
  EXPECT_THAT(compiling(Answer::json_schema, R"({"items": {"not": {}}})"), refused("not cannot"));
  EXPECT_THAT(compiling(Answer::json_schema, R"({"minLength": "1"})"), refused("minLength"));
  EXPECT_THAT(compiling(Answer::json_schema, R"({"$ref": "#"  , "type": []})"), refused("no text"));
  EXPECT_THAT(compiling(Answer::json_schema, R"({"$ref": "http://a/b"})"), refused("$ref"));
  EXPECT_THAT(compiling(Answer::json_schema, R"({"pattern": "abc", "minLength": 5})"),
              refused("minLength is longer"));
  EXPECT_THAT(compiling(Answer::json_schema, R"({"exclusiveMinimum": 0, "maximum": 1e-30})"),
              refused("15 decimals"));
  EXPECT_THAT(compiling(Answer::json_schema, R"({"type": "integer", "minimum": 1e30})"),
              refused("19 digits"));
  EXPECT_THAT(compiling(Answer::regex, "a(?=b)"), refused("look-ahead"));
  EXPECT_THAT(compiling(Answer::regex, "a^b"), refused("at offset 1"));
  EXPECT_THAT(compiling(Answer::regex, R"((a)\1)"), refused(R"(\1 is not supported)"));
  EXPECT_THAT(compiling(Answer::regex, "\xff"), refused("UTF-8"));
  EXPECT_THAT(compiling(Answer::grammar, "root ::= other"), refused("no rule called other"));
  EXPECT_THAT(compiling(Answer::grammar, "root ::= \"a\" root"), refused("no text"));
  EXPECT_THAT(
      [] { compile({.tools = {{"f", R"({"multipleOf": 2})"}}, .chat = true}, {Calls::harmony}); },
      refused("tool f: the schema keyword multipleOf"));
}

TEST(Refusals, CoverWhatIsTooLarge) {
  EXPECT_THAT(compiling(Answer::regex, std::string(1 << 20, 'a')), refused("at most 262144 bytes"));
  EXPECT_THAT(compiling(Answer::regex, "(((){999}){999}){999}"), refused("too large"));
  EXPECT_THAT(compiling(Answer::regex, "(a?){9999}"), refused("too large"));
  EXPECT_THAT(compiling(Answer::regex, "(.a){999}"), refused("too large"));
  EXPECT_THAT(compiling(Answer::regex, std::string(9999, '(')), refused("nest"));
  EXPECT_THAT(compiling(Answer::json_schema, std::string(99'999, '[')), refused("not valid JSON"));
  EXPECT_THAT(compiling(Answer::json_schema, std::string(999, '[') + std::string(999, ']')),
              refused("nested deeper"));
  std::string choices = R"({"allOf": [true)";
  for (int i = 0; i < 30; ++i) choices += R"(, {"anyOf": [{"minimum": 1}, {"maximum": 9}]})";
  EXPECT_THAT(compiling(Answer::json_schema, choices + "]}"), refused("too large"));
}

TEST(Refusals, AreAllThatDamagedSourcesCause) {
  std::mt19937 random(1);
  const GrammarCompiler compiler(vocabulary(), {}, {end_token()});
  int compiled = 0;
  for (const Constraint& seed : std::initializer_list<Constraint>{
           {Answer::regex, R"(^(a|[^b-d\d]{2,30}|\u00e9+?)*(?:x{3}|\.)?$)"},
           {Answer::grammar, "root ::= (a | [^x]{0,25})* \"\\n\"?\na ::= \"(\" root a* \")\" | ."},
           {Answer::json_schema, R"({"anyOf":[{"$ref":"#"},{"items":{"enum":[1,[]],"minimum":1}},
             {"required":["a"],"properties":{"a":{"pattern":"^a*","maxLength":25}}}]})"}}) {
    for (int round = 0; round < 300; ++round) {
      Constraint damaged = seed;
      for (int edit = 0; edit <= round % 2; ++edit) {
        const std::string piece = seed.source.substr(random() % seed.source.size(), random() % 3);
        damaged.source.replace(random() % damaged.source.size(), random() % 3, piece);
      }
      SCOPED_TRACE(damaged.source);
      try {
        Walk walk(*compiler.compile(damaged));
        while (walk.tokens.size() < 20 && walk.step(random)) {
        }
        ++compiled;
      } catch (const InvalidArgument& error) {
        EXPECT_STRNE(error.what(), "");
      }
    }
  }
  EXPECT_GT(compiled, 200);
}

TEST(Compiler, ServesManyThreadsAndMoreGrammarsThanItKeeps) {
  const GrammarCompiler compiler(vocabulary(), {}, {end_token()});
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 600; ++i) {
        const std::string text = std::to_string(i % 300);
        EXPECT_TRUE(Walk(*compiler.compile({Answer::regex, text})).accepts(text));
      }
    });
  }
}

/// A random reply, as the format's own parser reads it.
struct Parsed {
  std::string reasoning, content;
  std::vector<std::pair<std::string, std::string>> calls;
};

struct Format {
  const char* name;
  ReplyFormat format;
  const char* prompt;
  bool reasons = false;
};

class Replies : public testing::TestWithParam<Format> {
 protected:
  static std::vector<Parsed> sample(Constraint constraint) {
    constraint.chat = true;
    const auto grammar = compile(constraint, GetParam().format);
    const std::vector<TokenId> prompt = vocabulary().encode(GetParam().prompt);
    std::mt19937 random(1);
    std::vector<Parsed> replies;
    while (replies.size() < 100) {
      Walk walk(*grammar, prompt);
      if (!walk.finish(random)) continue;
      const auto parser =
          ReplyParser::create(GetParam().format, vocabulary(), {prompt, !constraint.tools.empty()});
      std::vector<ReplyDelta> deltas = parser->push(walk.tokens);
      std::ranges::move(parser->finish(), std::back_inserter(deltas));
      Parsed& reply = replies.emplace_back();
      for (const auto& [kind, text] : deltas) {
        if (kind == Kind::call) reply.calls.emplace_back(text, "");
        if (kind == Kind::arguments) reply.calls.back().second += text;
        if (kind == Kind::content) reply.content += text;
        if (kind == Kind::reasoning) reply.reasoning += text;
      }
    }
    return replies;
  }
};

TEST_P(Replies, TheAnswerIsBoundAndTheReasoningIsFree) {
  size_t longest = 0;
  for (const Parsed& reply : sample({Answer::json_schema, kSchema})) {
    EXPECT_THAT(reply.content, MatchesRegex(kValid));
    longest = std::max(longest, reply.reasoning.size());
  }
  EXPECT_EQ(longest > 40, GetParam().reasons);
}

TEST_P(Replies, ARequiredCallIsMadeAndNothingElse) {
  size_t most = 0;
  for (const Parsed& reply : sample({.tools = {{"f", kSchema}, {"g_2"}}, .call_required = true})) {
    EXPECT_EQ(reply.content, "");
    ASSERT_FALSE(reply.calls.empty());
    most = std::max(most, reply.calls.size());
    for (const auto& [name, arguments] : reply.calls) {
      EXPECT_THAT(name, AnyOf("f", "g_2"));
      if (name == "f") {
        EXPECT_THAT(arguments, MatchesRegex(kValid));
      }
      EXPECT_TRUE(accepts({Answer::json_object}, arguments)) << arguments;
    }
  }
  EXPECT_EQ(most > 1, GetParam().format.calls != Calls::harmony &&
                          GetParam().format.calls != Calls::bare_json);
}

TEST_P(Replies, ANamedCallIsMadeOnce) {
  for (const Parsed& reply :
       sample({.tools = {{"f", kSchema}}, .call_required = true, .parallel_calls = false})) {
    EXPECT_THAT(reply.calls, ElementsAre(testing::Pair("f", MatchesRegex(kValid))));
  }
}

TEST_P(Replies, AStrictToolMayBeCalledOrNot) {
  for (const Answer answer : {Answer::any, Answer::choice}) {
    size_t calls = 0;
    size_t answers = 0;
    for (const Parsed& reply :
         sample({.answer = answer, .choices = {"yes"}, .tools = {{"f", kSchema}}})) {
      EXPECT_THAT(reply.calls, testing::Each(testing::Pair("f", MatchesRegex(kValid))));
      if (answer == Answer::choice) {
        EXPECT_EQ(reply.content, reply.calls.empty() ? "yes" : "");
      }
      ++(reply.calls.empty() ? answers : calls);
    }
    EXPECT_GT(calls, 0);
    EXPECT_GT(answers, 0);
  }
}

TEST(Calls, AreWrittenAsTheTemplatesWriteThem) {
  const Constraint constraint{.tools = {{"f", R"({"properties": {"text": {"type": "string"},
      "On": {"type": "boolean"}, "box": {"properties": {"k": {"type": "array"}}}},
      "required": ["text"]})"}},
                              .call_required = true,
                              .chat = true};
  const auto allows = [&](Calls calls, std::string_view reply) {
    return Walk(*compile(constraint, {calls})).accepts(reply);
  };
  const auto xml = [&](const std::string& parameters) {
    return allows(Calls::tagged_xml,
                  "<tool_call>\n<function=f>\n" + parameters + "</function>\n</tool_call>");
  };
  const std::string text = "<parameter=text>\n1 <b>\"\n</param>\n</parameter>\n";
  EXPECT_TRUE(xml(
      text + "<parameter=On>\nTrue\n</parameter>\n<parameter=box>\n{\"k\": [1]}\n</parameter>\n"));
  EXPECT_FALSE(xml(text + "<parameter=On>\nyes\n</parameter>\n"));
  EXPECT_FALSE(xml(""));
  EXPECT_TRUE(allows(
      Calls::tagged_braces,
      R"(<|tool_call>call:f{box:{k:[1,<|"|>a<|"|>]},On:true,text:<|"|>"}<|"|>}<tool_call|>)"));
  EXPECT_FALSE(allows(Calls::tagged_braces, R"(<|tool_call>call:f{text:"a"}<tool_call|>)"));
}

INSTANTIATE_TEST_SUITE_P(
    Formats, Replies,
    testing::Values(Format{"harmony", {Calls::harmony}, "<|start|>assistant", true},
                    Format{"tags", {Calls::tagged_json, true}, "<think>a</think><|end|>", true},
                    Format{"tags_in_thought", {Calls::tagged_json, true}, "<think>\n", true},
                    Format{"tags_after_thought", {Calls::tagged_json, true}, "<think></think>\n"},
                    Format{"xml", {Calls::tagged_xml, true}, "<think>\n", true},
                    Format{"braces", {Calls::tagged_braces, true}, "<|end|>", true},
                    Format{"braces_after_thought",
                           {Calls::tagged_braces, true},
                           "<|channel>thought\n<channel|>"},
                    Format{"listed", {Calls::listed_json}, "a"},
                    Format{"named", {Calls::named_json, true}, "[THINK]a[/THINK]<|end|>", true},
                    Format{"bare", {Calls::bare_json}, "a"}),
    [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace treadle::test
