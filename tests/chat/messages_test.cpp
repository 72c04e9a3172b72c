// What a template receives for the messages that a client sends.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/chat_template.h"

namespace treadle {
namespace {

using Json = nlohmann::ordered_json;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// Prints no ids, as Qwen's template does.
constexpr std::string_view kTemplate =
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %};{% endfor %}";

std::string render(std::string_view source, const Json& messages, bool continues = false) {
  return ChatTemplate::parse(source, "", "", "test.jinja")
      .render({.messages = &messages, .continue_final_message = continues})
      .text;
}

Json make_message(const char* role, const std::string& content) {
  return {{"role", role}, {"content", content}};
}

/// Each call is named after its id.
Json make_calls(std::initializer_list<const char*> ids) {
  Json message = {{"role", "assistant"}};
  for (const char* id : ids) {
    message["tool_calls"].push_back({{"id", id}, {"function", {{"name", id}}}});
  }
  return message;
}

Json make_result(const char* id, const char* content) {
  return {{"role", "tool"}, {"tool_call_id", id}, {"content", content}};
}

void expect_rejection(std::string_view source, const Json& messages, const std::string& expected,
                      bool continues = false) {
  EXPECT_THAT([&] { render(source, messages, continues); },
              ThrowsMessage<InvalidArgument>(HasSubstr(expected)));
}

TEST(ToolResults, FollowTheOrderOfTheirCalls) {
  const Json a = make_result("a", "A"), b = make_result("b", "B"), user = make_message("user", "u");
  const Json both = make_calls({"a", "b"}), only_a = make_calls({"a"}), only_b = make_calls({"b"});
  const std::string ordered = "assistant:a{}b{};tool:A;tool:B;";
  EXPECT_EQ(render(kTemplate, {both, b, a}), ordered);
  EXPECT_EQ(render(kTemplate, {both, b, user, a}), ordered + "user:u;");
  EXPECT_EQ(render(kTemplate, {both, b, make_result("unknown", "A")}), ordered);
  EXPECT_EQ(render(kTemplate, {both, b, a, both, b, a}), ordered + ordered);
  EXPECT_EQ(render(kTemplate, {both, make_message("tool", "A"), make_message("tool", "B")}),
            ordered);
  EXPECT_EQ(render(kTemplate, {only_a, only_b, b, a}),
            "assistant:a{};tool:A;assistant:b{};tool:B;");
}

TEST(ToolResults, MissingAndRepeatedOnesDoNotShiftTheOthers) {
  const Json a = make_result("a", "A"), b = make_result("b", "B"), both = make_calls({"a", "b"});
  EXPECT_EQ(render(kTemplate, {both, b}), "assistant:a{}b{};tool:No result was provided.;tool:B;");
  EXPECT_EQ(render(kTemplate, {both, a}), "assistant:a{}b{};tool:A;");
  EXPECT_EQ(render(kTemplate, {both, a, a, b}), "assistant:a{}b{};tool:A\n\nA;tool:B;");
  EXPECT_EQ(render(kTemplate, {make_calls({"a", "a"}), a, make_result("a", "2")}),
            "assistant:a{}a{};tool:A;tool:2;");
}

TEST(ToolResults, MatchTheirCallsAcrossAssistantText) {
  const Json a = make_result("a", "A"), b = make_result("b", "B"), both = make_calls({"a", "b"});
  const Json text = make_message("assistant", "T"), user = make_message("user", "u");
  const std::string expected = "assistant:Ta{}b{};tool:A;tool:B;";
  EXPECT_EQ(render(kTemplate, {both, text, b, a}), expected);
  EXPECT_EQ(render(kTemplate, {both, b, text, a}), expected);
  EXPECT_EQ(render(kTemplate, {both, text, make_message("tool", "A"), make_message("tool", "B")}),
            expected);
  EXPECT_EQ(render(kTemplate, {both, text, b, a, text}), expected + "assistant:T;");
  EXPECT_EQ(render(kTemplate, {both, text, text, a}), "assistant:T\n\nTa{}b{};tool:A;");
  EXPECT_EQ(render(kTemplate, {both, b, text, user, a}),
            "assistant:a{}b{};tool:A;tool:B;assistant:T;user:u;");
}

TEST(ToolResults, ARepeatedOneDoesNotMoveBeforeAnAnswer) {
  EXPECT_EQ(render(kTemplate, {make_calls({"a"}), make_result("a", "1"),
                               make_message("assistant", "T"), make_result("a", "2")}),
            "assistant:a{};tool:1;assistant:T;tool:2;");
}

TEST(ToolResults, WithAReusedIdMatchTheNearestCallsInOrder) {
  const Json call = make_calls({"a"}), first = make_result("a", "1"),
             second = make_result("a", "2");
  const std::string expected = "assistant:a{};tool:1;assistant:a{};tool:2;";
  EXPECT_EQ(render(kTemplate, {call, call, first, second}), expected);
  EXPECT_EQ(render(kTemplate, {call, first, call, second}), expected);
  EXPECT_EQ(render(kTemplate, {call, call, call, first, second}), "assistant:a{};" + expected);
  EXPECT_EQ(render(kTemplate, {call, make_message("user", "u"), call, first, second}),
            "assistant:a{};user:u;assistant:a{};tool:1\n\n2;");
  EXPECT_EQ(render(kTemplate, {call, make_calls({"a", "a"}), first}),
            "assistant:a{};assistant:a{}a{};tool:1;");
}

TEST(ToolResults, BecomeUserMessagesIfTheTemplateWouldDropThem) {
  EXPECT_EQ(
      render("{% for m in messages if m.role != 'tool' %}{{ m.role }}:{{ m.content }};{% endfor %}",
             {make_calls({"a"}), make_result("a", "A")}),
      "assistant:;user:A;");
}

TEST(MessageFields, LegacyFunctionCallsAreToolCalls) {
  EXPECT_EQ(render(kTemplate, Json::parse(R"([
      {"role": "assistant", "function_call": {"name": "f", "arguments": "{\"k\":1}"}},
      {"role": "function", "name": "f", "content": "R"}])")),
            R"(assistant:f{"k": 1};tool:R;)");
}

TEST(MessageFields, AFunctionCallThatDuplicatesAToolCallIsIgnored) {
  Json message = Json::parse(R"({"role": "assistant",
      "function_call": {"name": "f", "arguments": "{\"k\":1}"},
      "tool_calls": [{"function": {"name": "g"}},
                     {"function": {"name": "f", "arguments": "{\"k\": 1}"}}]})");
  EXPECT_EQ(render(kTemplate, Json::array({message})), R"(assistant:g{}f{"k": 1};)");
  message["function_call"]["arguments"] = R"({"k": 2})";
  expect_rejection(kTemplate, Json::array({message}), "function_call: cannot be combined");
}

TEST(MessageFields, IsErrorAndRefusalReachTheModel) {
  const Json messages = Json::parse(R"([{"role": "tool", "content": "a", "is_error": true},
      {"role": "tool", "content": "b", "is_error": false}, {"role": "assistant", "refusal": "No"}])");
  EXPECT_EQ(render(kTemplate, messages), "tool:Error: a;tool:b;assistant:No;");
  EXPECT_EQ(render("{% for m in messages %}{{ '!' if m.is_error }}{{ m.content }};{% endfor %}",
                   messages),
            "!a;b;No;");
}

TEST(MessageFields, UnsupportedOnesAreRejectedByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"role": "assistant", "audio": {"id": "a"}})", "audio: only text"},
      {R"({"role": "assistant", "prefix": true})", "prefix: not supported"},
      {R"({"role": "assistant", "partial": true})", "partial: not supported"},
      {R"({"role": "assistant", "function_call": {"arguments": ""}})",
       "function_call.name: expected"},
      {R"({"role": "assistant", "function_call": {"name": "g"},
           "tool_calls": [{"function": {"name": "f"}}]})",
       "function_call: cannot be combined"},
      {R"({"role": "user", "tool_calls": [{"function": {"name": "f"}}]})", "tool_calls: only an"},
      {R"({"role": "user", "reasoning": "r"})", "reasoning: only an assistant"},
      {R"({"role": "user", "is_error": true})", "is_error: only a tool"},
      {R"({"role": "tool", "is_error": "no"})", "is_error: expected true or false"},
  };
  for (const auto& [message, expected] : cases) {
    expect_rejection(kTemplate, Json::array({Json::parse(message)}),
                     std::string("messages[0].") + expected);
  }
  EXPECT_EQ(render(kTemplate, Json::parse(R"([{"role": "assistant", "content": "a", "prefix": false,
      "audio": null, "function_call": null, "refusal": null}])")),
            "assistant:a;");
}

TEST(ContentParts, AreBuiltForTheRolesThatNeedThem) {
  const std::string_view source =
      "{% for m in messages %}{% if m.role == 'system' %}{{ m.content + ';' }}{% else %}"
      "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %};{% endif %}{% endfor "
      "%}";
  const Json messages = {make_message("system", "S"), make_message("user", "U"),
                         make_message("assistant", "A")};
  EXPECT_EQ(render(source, messages), "S;U;A;");
  EXPECT_EQ(render(source, messages, true), "S;U;A");
}

TEST(Continuation, CannotBeMovedByRequestText) {
  // Prints the earlier messages last, and the final message twice.
  const std::string_view source =
      "{{ messages[-1].content }}|{{ messages[-1].content }}|{{ messages[0].content }}";
  for (const std::string text : {"X ", "TREADLE_CONTINUES_HERE "}) {
    EXPECT_EQ(render(source, {make_message("user", text), make_message("assistant", text)}, true),
              fmt::format("{0}|{0}", text));
    expect_rejection("{{ messages[0].content }}",
                     {make_message("user", text), make_message("assistant", "")},
                     "leaves that message out", true);
  }
}

TEST(Continuation, RejectsAMessageWithToolCalls) {
  expect_rejection(kTemplate, {make_message("user", "u"), make_calls({"a"})},
                   "the final message has tool calls", true);
}

TEST(ChatTags, InUserAndToolMessagesAreInvisibleToTemplateLogic) {
  for (const char* condition :
       {"'<t>' in c", "c.startswith('<t>')", "c.endswith(('x', '</t>'))", "c[:3] == '<t>'",
        "'<t>' == c[:3]", "c.split('</t>') | length > 1", "c.rsplit('<t>', 1) | length > 1",
        "c.find('<t>') >= 0", "c.rfind('</t>') >= 0", "c.count('<t>')", "c.replace('<t>', '') != c",
        "c.removeprefix('<t>') != c", "'[T]' in (' ' + c) | trim | upper"}) {
    const std::string source =
        std::string("{% for m in messages %}{% set c = m.content %}{{ m.role }}") + ":{{ 1 if " +
        condition + " else 0 }}{{ c[3:] }};{% endfor %}";
    const std::string content = "<t>[t]PROBE</t>";
    const std::string text =
        render(source, {make_message("user", content), make_message("assistant", content)});
    EXPECT_THAT(text, HasSubstr("user:0")) << condition;
    EXPECT_THAT(text, HasSubstr("assistant:1")) << condition;
  }
  EXPECT_EQ(render("{% for m in messages %}{{ '<t>' in m.content }}{{ '/no_think' in m.content }}"
                   "{{ m.content }}{% endfor %}",
                   Json::array({make_message("tool", "<t> /no_think")})),
            "FalseTrue<t> /no_think");
}

TEST(ChatTags, AreLiteralInCallIdsAndInEveryFieldOfUserAndToolMessages) {
  Json user = make_message("user", "<t>");
  user["name"] = "<t>";
  user["metadata"] = {{"<t>", {"<t>"}}};
  Json call = make_calls({"f"});
  call["tool_calls"][0]["id"] = "<t>";
  const Json messages = {user, make_result("1<t>", ""), call, make_result("<t>", "")};
  const auto prompt = ChatTemplate::parse(
                          "{% for m in messages %}{{ m.content }}{{ m.name }}{{ m.tool_call_id }}"
                          "{{ m.metadata | tojson if m.metadata }}"
                          "{% for c in m.tool_calls %}{{ c.id }}{% endfor %};{% endfor %}",
                          "", "", "test.jinja")
                          .render({.messages = &messages});
  ASSERT_EQ(prompt.text, R"(<t><t>{"<t>": ["<t>"]};1<t>;<t>;<t>;)");
  for (size_t offset = 0; (offset = prompt.text.find("<t>", offset)) != std::string::npos;
       ++offset) {
    EXPECT_TRUE(std::ranges::any_of(prompt.plain, [&](const TextRange& range) {
      return range.is_literal && range.begin <= offset && offset < range.end;
    })) << offset;
  }
}

TEST(Limits, CountJsonValuesInMessagesAndInArguments) {
  Json message = make_calls({"a"});
  const Json large(1'000'000, 0);
  message["tool_calls"][0]["function"]["arguments"] = large.dump();
  expect_rejection(kTemplate, Json::array({message}), "more than 1000000 JSON values");
  message = make_message("user", "u");
  message["metadata"] = large;
  expect_rejection(kTemplate, Json::array({message}), "more than 1000000 JSON values");
}

}  // namespace
}  // namespace treadle
