// Lets the Python tests call the chat template and the reply parser. Each line of input is a JSON
// request and gets one line of JSON, which is {"error": ...} if Treadle threw.
//
//   {"source", "variables"}                       {"text", "plain"}
//   {"folder", "messages", ...ChatInput's fields,
//    "verbatim"}                                  {"text", "plain", "seconds"}
//   {"folder", "prompt", "reply"}                 {"deltas": [[kind, text], ...], "end_tokens"}

#include <ctime>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "text/chat_template.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/json.h"
#include "text/reply_parser.h"

namespace {

using namespace treadle;
using Json = nlohmann::ordered_json;

Json describe(std::string_view text, const std::vector<TextRange>& ranges) {
  Json result = {{"text", text}, {"plain", Json::array()}};
  for (const TextRange& range : ranges) result["plain"].push_back({range.begin, range.end});
  return result;
}

Json render_source(const Json& request) {
  const jinja::Value variables = jinja::from_json(request["variables"], jinja::Origin::request);
  const jinja::Text text =
      jinja::render(jinja::parse(request["source"].get<std::string>()), variables.as_dict());
  return describe(text.view(), text.request_ranges());
}

Json render_chat(const ChatTemplate& chat_template, const Json& request) {
  const auto field = [&](const char* name) {
    return request.contains(name) ? &request[name] : nullptr;
  };
  const ChatInput input{field("messages"), field("tools"), field("variables"),
                        request.value("add_generation_prompt", true),
                        request.value("continue_final_message", false)};
  const std::clock_t start = std::clock();
  const RenderedChat chat = request.value("verbatim", false) ? chat_template.render_verbatim(input)
                                                             : chat_template.render(input);
  const double seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  Json result = describe(chat.text, chat.plain);
  result["seconds"] = seconds;
  return result;
}

Json parse_reply(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                 const Json& request) {
  constexpr const char* kKinds[] = {"content", "reasoning", "call", "arguments"};
  const auto tokens = [&](const char* name) {
    const Json& given = request[name];
    return given.is_string() ? tokenizer.encode(given.get<std::string>())
                             : given.get<std::vector<TokenId>>();
  };
  const ReplyFormat format = ReplyFormat::detect(tokenizer, chat_template);
  const auto parser = ReplyParser::create(format, tokenizer, {tokens("prompt"), true});
  Json result = {{"deltas", Json::array()}, {"end_tokens", format.end_tokens}};
  for (const auto& deltas : {parser->push(tokens("reply")), parser->finish()}) {
    for (const ReplyDelta& delta : deltas) {
      result["deltas"].push_back(Json::array({kKinds[static_cast<int>(delta.kind)], delta.text}));
    }
  }
  return result;
}

Json answer(const Json& request) try {
  static std::map<std::filesystem::path, Tokenizer> tokenizers;
  if (request.contains("source")) return render_source(request);
  const std::filesystem::path folder = request["folder"].get<std::string>();
  const ChatTemplate chat_template = ChatTemplate::load(folder);
  if (!request.contains("reply")) return render_chat(chat_template, request);
  if (!tokenizers.contains(folder))
    tokenizers.emplace(folder, Tokenizer::load(folder / "tokenizer.json"));
  return parse_reply(chat_template, tokenizers.at(folder), request);
} catch (const Error& error) {
  return {{"error", error.what()}};
}

}  // namespace

int main() {
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << answer(Json::parse(line)) << '\n' << std::flush;
  }
}
