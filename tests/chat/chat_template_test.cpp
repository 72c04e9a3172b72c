#include "text/chat_template.h"

#include <gmock/gmock.h>

#include <future>
#include <nlohmann/json.hpp>

#include "chat/folder.h"

namespace treadle {
namespace {

using Json = nlohmann::ordered_json;
using testing::HasSubstr;

constexpr const char* kHello = R"([{"role": "user", "content": "hi"}])";

ChatTemplate compile(const std::string& source) {
  return ChatTemplate::load(Folder{{"chat_template.jinja", source}}.path);
}

/// The text, with the request's parts in square brackets.
std::string render(const ChatTemplate& chat_template, const std::string& messages = kHello,
                   const char* tools = "null", const char* variables = "null") {
  const Json json[] = {Json::parse(messages), Json::parse(tools), Json::parse(variables)};
  auto [text, plain] = chat_template.render({&json[0], &json[1], &json[2]});
  for (; !plain.empty(); plain.pop_back()) {
    text.insert(plain.back().end, "]").insert(plain.back().begin, "[");
  }
  return text;
}

template <class Kind>
std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Kind& error) {
    return error.what();
  }
  return "no error";
}

std::string syntax_error(const std::string& source) {
  return error_of<Error>([&] { compile(source); });
}

std::string refusal(const std::string& source, const std::string& messages = kHello,
                    const char* tools = "null", const char* variables = "null") {
  const ChatTemplate chat_template = compile(source);
  return error_of<InvalidArgument>([&] { render(chat_template, messages, tools, variables); });
}

std::string repeat(const std::string& text, int count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

TEST(ChatTemplate, ReadsSpecialTokensAsStringsOrObjects) {
  const ChatTemplate loaded = ChatTemplate::load(
      Folder{{"tokenizer_config.json", R"({"bos_token": {"content": "<s>"}, "eos_token": "</s>",
          "pad_token": null, "add_bos_token": true,
          "chat_template": "{{ bos_token }}{{ unk_token }}{{ pad_token }}"})"},
             {"special_tokens_map.json", R"({"unk_token": {"content": "<unk>"}})"}}
          .path);
  EXPECT_EQ(render(loaded), "<s><unk>");
  EXPECT_EQ(loaded.special_token("eos_token"), "</s>");
  EXPECT_EQ(loaded.special_token("pad_token"), "");
}

TEST(ChatTemplate, PrefersItsOwnFileAndReadsItAsPeopleSaveIt) {
  const std::string mark = "\xef\xbb\xbf";
  const Folder folder{{"tokenizer_config.json", mark + "{\"chat_template\": \"old\"}\r\n"},
                      {"chat_template.jinja", mark + "{% if 1 %}\r\na\r\nb{% endif %}\r\n"}};
  EXPECT_EQ(render(ChatTemplate::load(folder.path)), "a\nb");
}

TEST(ChatTemplate, PicksANamedTemplateByWhetherThereAreTools) {
  const Folder folder{{"tokenizer_config.json", R"({"chat_template": [
      {"name": "tool_use", "template": "T"}, {"name": "default", "template": "D"}]})"}};
  const ChatTemplate loaded = ChatTemplate::load(folder.path);
  EXPECT_EQ(render(loaded, kHello, "[]"), "D");
  EXPECT_EQ(render(loaded, kHello, R"([{"function": {"name": "f"}}])"), "T");
}

TEST(ChatTemplate, ABaseModelLoadsAndCannotRender) {
  const ChatTemplate loaded = ChatTemplate::load(Folder{{"other", ""}}.path);
  EXPECT_FALSE(loaded.exists());
  EXPECT_EQ(error_of<InvalidArgument>([&] { render(loaded); }), "this model has no chat template");
}

TEST(ChatTemplate, ADamagedFileIsNamed) {
  for (const char* config : {"{", "[]", R"({"chat_template": 5})", R"({"chat_template": "{{"})"}) {
    const Folder folder{{"tokenizer_config.json", config}};
    EXPECT_THAT(error_of<Error>([&] { ChatTemplate::load(folder.path); }),
                HasSubstr("tokenizer_config.json: "));
  }
  for (const char* source : {"", "version https://git-lfs.github.com/spec/v1\n", "caf\xe9"}) {
    const Folder folder{{"chat_template.jinja", source}};
    EXPECT_THAT(error_of<Error>([&] { ChatTemplate::load(folder.path); }),
                HasSubstr("chat_template.jinja: "));
  }
}

TEST(ChatTemplate, RolesMayBuildControlTokensAndOtherTextMayNot) {
  const ChatTemplate loaded =
      compile("{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}{{ x }}");
  EXPECT_EQ(render(loaded, kHello, "null", R"({"x": "<|end|>"})"), "<|user|>[hi][<|end|>]");

  const Json messages = Json::parse(R"([{"role": "end", "content": ""}])");
  const RenderedChat chat = loaded.render_verbatim({&messages});
  ASSERT_EQ(chat.plain.size(), 1);
  EXPECT_EQ(chat.text.substr(chat.plain[0].begin, chat.plain[0].end - chat.plain[0].begin), "end");
}

TEST(ChatTemplate, ABadRequestIsToldItsField) {
  const std::pair<const char*, const char*> cases[] = {
      {"{}", "messages: expected an array, found dict"},
      {"[]", "messages: expected at least one"},
      {"[1]", "messages[0]: expected an object, found int"},
      {"[{}]", "messages[0].role: expected a string, found nothing"},
      {R"([{"role": "end"}])", "messages[0].role: expected one of system, developer, user"},
      {R"([{"role": "user", "content": 1}])", "messages[0].content: expected a string"},
      {R"([{"role": "user", "content": [{"type": "image_url"}]}])",
       "messages[0].content[0].type: only text is supported, found 'image_url'"},
      {R"([{"role": "assistant", "tool_calls": [{"function": {}}]}])",
       "messages[0].tool_calls[0].function.name: expected a string"},
  };
  for (const auto& [messages, error] : cases) EXPECT_THAT(refusal("a", messages), HasSubstr(error));
  EXPECT_THAT(refusal("a", kHello, "[{}]"), HasSubstr("tools[0].function: expected an object"));
  EXPECT_THAT(refusal("a", kHello, "null", R"({"messages": []})"), HasSubstr("'messages' cannot"));
}

TEST(ChatTemplate, RendersOnManyThreadsAtOnce) {
  const ChatTemplate loaded = compile("{% for i in range(2000) %}{{ 'a' + 'b' }}{% endfor %}");
  std::future<std::string> results[4];
  for (auto& result : results)
    result = std::async(std::launch::async, [&] { return render(loaded); });
  for (auto& result : results) EXPECT_EQ(result.get(), repeat("ab", 2000));
}

TEST(Jinja, ErrorsGiveTheLine) {
  EXPECT_THAT(syntax_error("{# \n #}\r\n{{ 1 + }}"),
              HasSubstr("chat_template.jinja: chat template: line 3: expected an expression"));
  EXPECT_THAT(syntax_error("{% if 1 %}\n"), HasSubstr("expected 'endif', found the end"));
  EXPECT_EQ(refusal("\n{{ raise_exception('No.') }}"), "No. (chat template, line 2)");
  EXPECT_EQ(refusal("{% macro f() %}\n{{ 'a\n' ~\n x.y }}{% endmacro %}\n{{ f() }}"),
            "'x' is undefined (chat template, line 4)");
}

TEST(Jinja, DeepOrLongSourceIsRefused) {
  for (const char* opener : {"(", "[", "not ", "-", "1 + ", "a.", "a|", "1 if 1 else ", "f("}) {
    EXPECT_THAT(syntax_error("{{ " + repeat(opener, 5000) + "a }}"), HasSubstr("deeper than 200"));
  }
  EXPECT_THAT(syntax_error(repeat("{% if 1 %}", 5000)), HasSubstr("deeper than 200"));
  EXPECT_THAT(syntax_error(std::string((1 << 20) + 1, 'a')), HasSubstr("1048576"));
}

TEST(Jinja, RunawayTemplatesAreStopped) {
  const auto growing = [](const char* start, const char* next) {
    return fmt::format(
        "{{% set n = namespace(x={}) %}}{{% for i in range(100000 if add_generation_prompt else 0) "
        "%}}"
        "{{% set n.x = {} %}}{{% endfor %}}",
        start, next);
  };
  EXPECT_THAT(refusal("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), HasSubstr("than 1000"));
  EXPECT_THAT(refusal(growing("'a'", "n.x + n.x")), HasSubstr("longer than 67108864 bytes"));
  EXPECT_THAT(refusal("{{ 'a' * 10 ** 30 }}"), HasSubstr("longer than 67108864 bytes"));
  EXPECT_THAT(refusal("{{ [0] * 5000000 if add_generation_prompt }}"),
              HasSubstr("longer than 4194304 items"));
  EXPECT_THAT(refusal(growing("0", "[n.x]")), HasSubstr("deeper than 128"));
  EXPECT_THAT(refusal(growing("0", "{'a': n.x}.get")), HasSubstr("deeper than 128"));
  EXPECT_THAT(refusal(growing("2", "n.x * n.x")), HasSubstr("too large"));
  EXPECT_THAT(refusal(growing("'a' * 50000", "'' + n.x")), HasSubstr("30000000 operations"));
  EXPECT_EQ(render(compile(growing("0", "namespace(x=n.x)"))), "");
  EXPECT_THAT(refusal("a", repeat("[", 200) + repeat("]", 200)), HasSubstr("deeper than 128"));
}

/// Copying the conversation once for each message would spend the budget many times over.
TEST(Jinja, WorkIsLinearInTheConversation) {
  const ChatTemplate loaded = compile(
      "{% for m in messages[::-1] %}{% set i = messages|length - loop.index %}"
      "{{ '<' + messages[i].content|trim + '>' }}{% endfor %}");
  const std::string message = R"({"role": "user", "content": "hi"})";
  const Json messages = Json::parse("[" + repeat(message + ",", 49'999) + message + "]");
  const RenderedChat chat = loaded.render({&messages});
  EXPECT_EQ(chat.text, repeat("<hi>", 50'000));
  EXPECT_EQ(chat.plain.size(), 50'000);
}

/// Evaluated naively, each of these would exceed the operation limit many times over.
TEST(Jinja, CommonQuadraticIdiomsTakeLinearWork) {
  const std::pair<const char*, const char*> cases[] = {
      {"{% for i in items %}{% set ns = namespace(found=0) %}{% for j in items[loop.index:] %}"
       "{% if j % 2 == 0 %}{% set ns.found = 1 %}{% endif %}{% endfor %}"
       "{% set total.n = total.n + ns.found %}{% endfor %}",
       "49998"},
      {"{% for i in items %}{% set ns = namespace(done=false) %}{% for j in range(i, 50000) %}"
       "{% if not ns.done %}{% set ns.done = true %}{% set total.n = total.n + 1 %}{% endif %}"
       "{% endfor %}{% endfor %}",
       "50000"},
      {"{% set ns = namespace(text='', list=[]) %}{% for i in items %}"
       "{% set ns.text = ns.text + 'abc' ~ 'def' %}{% set ns.list = ns.list + [i] %}{% endfor %}"
       "{% set total.n = ns.text | length + ns.list | length %}",
       "350000"},
      {"{% set names = items | map('string') | list %}{% for i in items %}"
       "{% set total.n = total.n + ((2 * i) | string in names) %}{% endfor %}",
       "25000"},
  };
  for (const auto& [source, expected] : cases) {
    EXPECT_EQ(render(compile(fmt::format(
                  "{{% if add_generation_prompt %}}{{% set items = range(50000) | list %}}"
                  "{{% set total = namespace(n=0) %}}{}{{{{ total.n }}}}{{% endif %}}",
                  source))),
              expected);
  }
}

}  // namespace
}  // namespace treadle
