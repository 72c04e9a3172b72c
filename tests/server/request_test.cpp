#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <ranges>

#include "server/access.h"
#include "server/anthropic.h"
#include "server/json_body.h"
#include "server/json_writer.h"
#include "server/openai_request.h"
#include "server/text_model.h"

namespace treadle {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

ServedModel served() {
  static const TextModel text = make_text_model();
  static const SamplingParams defaults{.temperature = 0.5, .top_k = 20};
  return {text, defaults, {"first", "second"}, 4096};
}

ApiRequest chat(std::string_view fields) {
  Json body = parse_body(
      fmt::format(R"({{"messages": [{{"role": "user", "content": "hi"}}], {}}})", fields));
  return read_chat_request(body, served());
}

ApiRequest completion(std::string_view fields) {
  Json body = parse_body(fmt::format("{{{}}}", fields));
  return read_completion_request(body, served());
}

/// The status and message of what a call throws.
std::string refusal(const auto& call) {
  try {
    call();
  } catch (const Refusal& error) {
    return fmt::format("{} {}", error.status, error.what());
  } catch (const InvalidArgument& error) {
    return fmt::format("400 {}", error.what());
  }
  return "accepted";
}

TEST(ApiRequest, NullMeansTheCheckpointsDefault) {
  const ApiRequest request = chat(R"("temperature": null, "stop": null, "n": null, "user": "u",
      "tools": null, "response_format": {"type": "text"}, "best_of": 1, "from_the_future": 1)");
  EXPECT_EQ(request.model, "first");
  EXPECT_EQ(request.text.sampling.temperature, 0.5);
  EXPECT_EQ(request.text.sampling.top_k, 20);
  EXPECT_EQ(request.text.sampling.logprobs, std::nullopt);
  EXPECT_EQ(request.text.max_tokens, std::nullopt);
}

TEST(ApiRequest, AChatFarPastTheContextCanOnlyBeCounted) {
  Json body = parse_body(fmt::format(R"({{"messages": [{{"role": "user", "content": "{}"}}]}})",
                                     std::string(20000, 'a')));
  EXPECT_THAT(refusal([&] { read_chat_request(body, served()); }),
              HasSubstr("400 the prompt has at least 8193 tokens"));
  EXPECT_EQ(read_chat_prompt(body, served()).size(), 20017);
}

TEST(ApiRequest, FieldsReachTheEngine) {
  const ApiRequest request = chat(R"("model": "second", "temperature": 0, "top_k": -1,
      "top_p": 0.25, "min_p": 0.125, "seed": -2, "presence_penalty": 1, "frequency_penalty": -1,
      "repetition_penalty": 2, "logit_bias": {"5": -100}, "stop_token_ids": [6], "min_tokens": 3.0,
      "max_tokens": 5, "max_completion_tokens": 9, "stop": "x", "logprobs": true, "top_logprobs": 2,
      "prompt_logprobs": 4, "n": 2, "ignore_eos": true, "cache_salt": "s")");
  const SamplingParams& sampling = request.text.sampling;
  EXPECT_EQ(request.model, "second");
  EXPECT_THAT(
      (std::array{sampling.temperature, sampling.top_p, sampling.min_p, sampling.presence_penalty,
                  sampling.frequency_penalty, sampling.repetition_penalty}),
      ElementsAre(0, 0.25, 0.125, 1, -1, 2));
  EXPECT_EQ(sampling.top_k, -1);
  EXPECT_EQ(sampling.seed, ~uint64_t{1});
  EXPECT_THAT(sampling.logit_bias, ElementsAre(Pair(5, -100)));
  EXPECT_THAT(sampling.stop_tokens, ElementsAre(6));
  EXPECT_EQ(sampling.min_tokens, 3);
  EXPECT_EQ(sampling.logprobs, 4);
  EXPECT_EQ(request.logprobs, 2);
  EXPECT_EQ(request.text.max_tokens, 9);
  EXPECT_THAT(request.text.reply.stop, ElementsAre("x"));
  EXPECT_EQ(request.text.n, 2);
  EXPECT_TRUE(request.text.ignore_eos && request.text.prompt_logprobs);
  EXPECT_EQ(request.text.cache_partition, "s");
}

TEST(ApiRequest, ABadFieldIsRefusedByName) {
  for (const std::string_view field :
       {R"("temperature": "hot")",
        R"("temperature": -1)",
        R"("top_p": 1e300)",
        R"("n": 0)",
        R"("n": 129)",
        R"("n": 1.5)",
        R"("max_tokens": 0)",
        R"("max_tokens": 1e10)",
        R"("seed": 0.5)",
        R"("stream": 1)",
        R"("stop": [1])",
        R"("stop": {})",
        R"("stop_token_ids": [268])",
        R"("logit_bias": {"268": 1})",
        R"("logit_bias": {"1x": 1})",
        R"("logit_bias": {"1": 101})",
        R"("top_logprobs": 1)",
        R"("top_logprobs": 21)",
        R"("best_of": 2)",
        R"("echo": true)",
        R"("response_format": {"type": "yaml"})",
        R"("guided_choice": ["a"], "guided_regex": "a")",
        R"("structured_outputs": {"choice": []})",
        R"("structured_outputs": {})",
        R"("structured_outputs": {"schema": {"type": "string"}})",
        R"("structured_outputs": {"json_object": false})",
        R"("response_format": {"type": "text", "schema": {}})",
        R"("stop_sequences": [1])",
        R"("n_predict": -2)",
        R"("num_beams": 2)",
        R"("function_call": {"name": "f"})",
        R"("min_tokens": 1, "guided_regex": "a")",
        R"("bad_words": ["a"])",
        R"("tools": [{"function": {"name": "a b"}}])",
        R"("tools": [{"type": "custom"}])",
        R"("tool_choice": {"type": "function", "function": {"name": "f"}})",
        R"("tool_choice": "required")",
        R"("tools": {})",
        R"("reasoning_effort": "all")",
        R"("chat_template_kwargs": [])",
        R"("prompt_logprobs": 1, "stream": true)"}) {
    const std::string message = refusal([&] { chat(field); });
    EXPECT_THAT(message, testing::StartsWith("400 ")) << field;
    EXPECT_THAT(message, HasSubstr(field.substr(1, field.find('"', 1) - 1)));
  }
  EXPECT_THAT(refusal([] { chat(R"("model": "third")"); }), HasSubstr("404 there is no model"));
}

TEST(ApiRequest, TheOutputLimitIsReadUnderEveryName) {
  for (const std::string_view name : {"max_tokens", "max_completion_tokens", "max_output_tokens",
                                      "max_new_tokens", "n_predict", "num_predict"}) {
    const std::string fields = fmt::format(R"("prompt": "a", "{}": 3)", name);
    EXPECT_EQ(chat(fields).text.max_tokens, 3) << name;
    EXPECT_EQ(completion(fields).text.max_tokens, 3) << name;
  }
  EXPECT_EQ(chat(R"("max_tokens": 5, "n_predict": 9)").text.max_tokens, 5);
  EXPECT_EQ(completion(R"("prompt": "a")").text.max_tokens, 16);
  EXPECT_EQ(completion(R"("prompt": "a", "n_predict": -1)").text.max_tokens, std::nullopt);
}

TEST(ApiRequest, StopStringsAreReadUnderBothNames) {
  constexpr std::string_view kFields = R"("stop": "x", "stop_sequences": ["y"], "max_tokens": 1)";
  EXPECT_THAT(chat(kFields).text.reply.stop, ElementsAre("x", "y"));
  Json body = parse_body(
      fmt::format(R"({{"messages": [{{"role": "user", "content": "hi"}}], {}}})", kFields));
  EXPECT_THAT(read_anthropic_request(body, served()).text.reply.stop, ElementsAre("x", "y"));
}

TEST(ApiRequest, OnlyTheSeedMinusOneIsUnseeded) {
  EXPECT_EQ(chat(R"("seed": -1)").text.sampling.seed, std::nullopt);
  EXPECT_EQ(chat(R"("seed": 18446744073709551615)").text.sampling.seed, ~uint64_t{0});
}

TEST(ApiRequest, ASchemaBesideJsonObjectBindsTheAnswer) {
  for (const std::string_view schema :
       {R"("schema": {"const": 1})", R"("json_schema": {"schema": {"const": 1}})"}) {
    const Constraint constraint =
        chat(fmt::format(R"("response_format": {{"type": "json_object", {}}})", schema))
            .text.constraint;
    EXPECT_EQ(constraint.answer, Constraint::Answer::json_schema);
    EXPECT_EQ(constraint.source, R"({"const":1})");
  }
}

TEST(ApiRequest, CompletionsRejectChatFields) {
  EXPECT_THAT(refusal([] { completion(R"("prompt": "a", "tools": [{}])"); }),
              HasSubstr("400 tools is not supported"));
}

TEST(ApiRequest, TokenIdsHaveALimitOnTheirDecodedSize) {
  const std::vector<std::vector<TokenId>> arrays(2, std::vector<TokenId>(kMaxTokenIds, kEnd));
  const Tokenizer& tokenizer = served().text.tokenizer();
  EXPECT_NO_THROW(check_decoded_size(std::span(arrays).first(1), "prompt", tokenizer));
  EXPECT_THAT(refusal([&] { check_decoded_size(arrays, "prompt", tokenizer); }),
              HasSubstr("400 prompt would decode to 29360128 bytes"));
}

TEST(ApiRequest, ToolChoiceNoneHidesTheTools) {
  const std::string tools = R"("tools": [{"type": "function", "function": {"name": "f"}}])";
  const ApiRequest offered = chat(tools), hidden = chat(tools + R"(, "tool_choice": "none")");
  EXPECT_TRUE(offered.text.reply.tools);
  EXPECT_FALSE(hidden.text.reply.tools);
  EXPECT_NE(offered.text.prompts, hidden.text.prompts);
  EXPECT_EQ(hidden.text.prompts, chat(R"("n": 1)").text.prompts);
}

TEST(ApiRequest, ToolChoiceDecidesWhatMayBeCalled) {
  const auto summary = [](std::string_view choice) {
    const Constraint constraint = chat(fmt::format(R"("tool_choice": {}, "tools": [
        {{"function": {{"name": "f", "parameters": {{"a": 1}}}}}},
        {{"function": {{"name": "g", "parameters": {{"b": 2}}, "strict": true}}}},
        {{"function": {{"name": "h", "parameters": {{"c": 3}}, "strict": false}}}}])",
                                                   choice))
                                      .text.constraint;
    std::string text = constraint.call_required ? "must" : "may";
    for (const auto& tool : constraint.tools)
      text += " " + tool.name + tool.parameters.value_or("");
    return constraint.parallel_calls ? text : text + " once";
  };
  EXPECT_EQ(summary(R"("auto")"), R"(may f g{"b":2} h)");
  EXPECT_EQ(summary(R"("none")"), "may");
  EXPECT_EQ(summary(R"("required")"), R"(must f{"a":1} g{"b":2} h)");
  EXPECT_EQ(summary(R"({"type": "function", "function": {"name": "f"}})"), R"(must f{"a":1} once)");
  EXPECT_EQ(summary(R"({"type": "allowed_tools", "allowed_tools": {"mode": "auto",
      "tools": [{"type": "function", "function": {"name": "h"}}]}})"),
            "may h");
}

TEST(ApiRequest, PromptsComeInFourShapes) {
  using Prompts = std::vector<std::vector<TokenId>>;
  EXPECT_EQ(completion(R"("prompt": "a")").text.prompts, (Prompts{{kBos, 'a'}}));
  EXPECT_EQ(completion(R"("prompt": ["a", "b"], "add_special_tokens": false)").text.prompts,
            (Prompts{{'a'}, {'b'}}));
  EXPECT_EQ(completion(R"("prompt": [1, 2])").text.prompts, (Prompts{{1, 2}}));
  EXPECT_EQ(completion(R"("prompt": [[1], [2]])").text.prompts, (Prompts{{1}, {2}}));
  for (const std::string prompt :
       {"null", "[]", "[[]]", "[-1]", "[268]", "[1, \"a\"]", "{}", "7"}) {
    EXPECT_THAT(refusal([&] { completion("\"prompt\": " + prompt); }), HasSubstr("400 prompt "));
  }
  EXPECT_THAT(
      refusal([] { completion(R"("prompt": [[1],[1],[1],[1],[1],[1],[1],[1],[1]], "n": 128)"); }),
      HasSubstr("1152 choices"));
}

TEST(JsonBody, HasLimits) {
  const auto nested = [](int depth) {
    return "{\"a\":" + std::string(depth - 1, '[') + "1" + std::string(depth - 1, ']') + "}";
  };
  const auto parse = [](const std::string& body) { return refusal([&] { parse_body(body); }); };
  EXPECT_EQ(parse(nested(kMaxJsonDepth)), "accepted");
  EXPECT_THAT(parse(nested(kMaxJsonDepth + 1)), HasSubstr("deeper than 64"));
  EXPECT_THAT(parse(nested(1000000)), HasSubstr("deeper than 64"));
  const auto repeat = [](std::string_view item, size_t count) {
    return fmt::format(R"({{"a":[{}]}})", fmt::join(std::views::repeat(item, count), ","));
  };
  EXPECT_EQ(parse(repeat("{}", (1 << 20) - 3)), "accepted");
  EXPECT_THAT(parse(repeat("{}", (1 << 20) - 2)), HasSubstr("over the limit of 1048576"));
  EXPECT_THAT(parse(repeat("0", 1 << 22)), HasSubstr("over the limit of 4194304"));
  EXPECT_EQ(parse("\xef\xbb\xbf{\r\n}"), "accepted");
  EXPECT_THAT(parse(R"({"a": 1, "a": 2})"), HasSubstr("two keys"));
  EXPECT_THAT(parse("[]"), HasSubstr("must be a JSON object"));
  for (const char* body : {"", "{", "{\"a\": \"\xff\"}", R"({"a": "\ud800"})"}) {
    EXPECT_THAT(parse(body), HasSubstr("not valid JSON"));
  }
}

TEST(JsonWriter, WritesWhatAParserReadsBack) {
  std::string text = "é\"\\";
  for (char c = 0; c < 0x7f; ++c) text += c;
  std::string out;
  JsonWriter json(out);
  json.object([&] {
    json.field(text, text);
    json.key("list").array([&] {
      json.object([] {});
      json.value(-0.5F);
      json.value(-std::numeric_limits<float>::infinity());
      json.value(std::optional<int>());
    });
  });
  EXPECT_EQ(Json::parse(out),
            (Json{{text, text}, {"list", {Json::object(), -0.5, -9999, nullptr}}}));
}

TEST(Access, TellsKeysApart) {
  const Access access(std::vector<std::string>{"one", "two"}, {}, true);
  EXPECT_EQ(access.authenticate({.authorization = "Bearer one"}), 0);
  EXPECT_EQ(access.authenticate({.authorization = "bearer two"}), 1);
  EXPECT_EQ(access.authenticate({.api_key = "two"}), 1);
  for (const char* header : {"", "one", "Bearer ", "Bearer on", "Bearer ones"}) {
    EXPECT_THAT(refusal([&] { access.authenticate({.authorization = header}); }), HasSubstr("401"));
  }
  EXPECT_THROW(Access(std::vector<std::string>{""}, {}, true), InvalidArgument);
}

TEST(Access, KeepsOtherOriginsOut) {
  const auto allows = [](const Access& access, const char* host, const char* origin) {
    return refusal([&] { access.check_origin({.host = host, .origin = origin}); }) == "accepted";
  };
  const Access local({}, {"https://app.example/"}, true);
  EXPECT_TRUE(allows(local, "localhost:8000", ""));
  EXPECT_TRUE(allows(local, "[::1]:8000", "http://[::1]:8000"));
  EXPECT_TRUE(allows(local, "127.0.0.1:8000", "https://app.example"));
  EXPECT_TRUE(allows(local, "app.example", ""));
  EXPECT_FALSE(allows(local, "localhost:8000", "http://localhost:3000"));
  EXPECT_FALSE(allows(local, "localhost:8000", "null"));
  EXPECT_FALSE(allows(local, "rebound.example:8000", ""));

  const Access locked(std::vector<std::string>{"key"}, {}, false);
  EXPECT_TRUE(allows(locked, "gpu-box:8000", "http://gpu-box:8000"));
  EXPECT_FALSE(allows(locked, "gpu-box:8000", "http://other.example"));

  const Access shared({}, {}, false);
  EXPECT_TRUE(allows(shared, "gpu-box:8000", ""));
  EXPECT_FALSE(allows(shared, "rebound.example:8000", "http://rebound.example:8000"));
}

}  // namespace
}  // namespace treadle
