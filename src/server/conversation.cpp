#include "server/conversation.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace treadle {

Json& Conversation::assistant(std::initializer_list<std::string_view> unless) {
  const auto has = [&](std::string_view field) { return messages.back().contains(field); };
  if (messages.empty() || messages.back()["role"] != "assistant" ||
      std::ranges::any_of(unless, has)) {
    messages.push_back({{"role", "assistant"}});
  }
  return messages.back();
}

void Conversation::add_text(std::string_view role, std::string text) {
  if (role == "assistant") {
    assistant({"content"})["content"] = std::move(text);
  } else {
    messages.push_back({{"role", role}, {"content", std::move(text)}});
  }
}

void Conversation::add_reasoning(std::string text) {
  if (!text.empty()) assistant({"reasoning", "content"})["reasoning"] = std::move(text);
}

void Conversation::add_call(std::string id, std::string name, std::string arguments) {
  Json function = {{"name", std::move(name)}, {"arguments", std::move(arguments)}};
  assistant({})["tool_calls"].push_back(
      {{"id", std::move(id)}, {"type", "function"}, {"function", std::move(function)}});
}

void Conversation::add_result(std::string call_id, std::string text) {
  add_text("tool", std::move(text));
  messages.back()["tool_call_id"] = std::move(call_id);
}

std::string part_type(const Fields& part, std::initializer_list<std::string_view> types) {
  const std::string type = part.text("type");
  for (const std::string_view medium : {"image", "audio", "video", "file", "document"}) {
    if (type.find(medium) == type.npos) continue;
    part.refuse("type", fmt::format("is {:?}, but only text is supported", type.substr(0, 64)));
  }
  return part.one_of("type", types);
}

std::string joined_text(const Fields& fields, std::string_view name,
                        std::initializer_list<std::string_view> types) {
  const Json* value = fields.find(name);
  if (value && !value->is_array()) return fields.text(name);
  std::string joined;
  std::string_view separator;
  for (const Fields& part : fields.parts(name)) {
    joined += std::exchange(separator, "\n");
    joined += part.text(part_type(part, types) == "refusal" ? "refusal" : "text");
  }
  return joined;
}

Json chat_tool(const Fields& tool, std::string_view schema_field) {
  Json function = {{"name", tool.text("name")}};
  if (const auto text = tool.get<std::string>("description")) function["description"] = *text;
  if (const Json* schema = tool.object(schema_field)) function["parameters"] = *schema;
  if (const auto strict = tool.get<bool>("strict")) function["strict"] = *strict;
  return {{"type", "function"}, {"function", std::move(function)}};
}

Json chat_named_tool(const Fields& choice) {
  return {{"type", "function"}, {"function", {{"name", choice.text("name")}}}};
}

Json chat_schema_format(const Fields& format) {
  return {{"type", "json_schema"}, {"json_schema", {{"schema", format.at("schema")}}}};
}

}  // namespace treadle
