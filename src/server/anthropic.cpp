#include "server/anthropic.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "server/conversation.h"
#include "server/item_writer.h"

namespace treadle {
namespace {

void add_blocks(const Fields& message, const std::string& role, Conversation& conversation) {
  std::optional<std::string> text;
  for (const Fields& block : message.parts("content")) {
    const std::string type =
        role == "assistant"
            ? part_type(block, {"text", "thinking", "redacted_thinking", "tool_use"})
            : part_type(block, {"text", "tool_result"});
    if (type == "text") {
      (text ? text->append("\n") : text.emplace()) += block.text("text");
    } else if (type == "thinking") {
      conversation.add_reasoning(block.text("thinking"));
    } else if (type == "tool_use") {
      conversation.add_call(block.text("id"), block.text("name"), block.at("input").dump());
    } else if (type == "tool_result") {
      conversation.add_result(block.text("tool_use_id"), joined_text(block, "content", {"text"}));
      if (block.get<bool>("is_error").value_or(false))
        conversation.messages.back()["is_error"] = true;
    }
  }
  if (text) conversation.add_text(role, std::move(*text));
}

void convert_messages(const Fields& fields, Json& chat) {
  Conversation conversation;
  if (std::string system = joined_text(fields, "system", {"text"}); !system.empty()) {
    conversation.add_text("system", std::move(system));
  }
  fields.at("messages");
  for (const Fields& message : fields.parts("messages")) {
    const std::string role = message.one_of("role", {"user", "assistant", "system"});
    if (message.at("content").is_array()) {
      add_blocks(message, role, conversation);
    } else {
      conversation.add_text(role, message.text("content"));
    }
  }
  // A last message of the assistant's is the start of the reply.
  const Json& messages = conversation.messages;
  if (!messages.empty() && messages.back()["role"] == "assistant") {
    chat["continue_final_message"] = true;
  }
  chat["messages"] = std::move(conversation.messages);
}

void convert_tools(const Fields& fields, Json& chat) {
  for (const Fields& tool : fields.parts("tools")) {
    if (tool.find("type")) tool.one_of("type", {"custom"});
    chat["tools"].push_back(chat_tool(tool, "input_schema"));
  }
  if (!fields.find("tool_choice")) return;
  const Fields choice = fields.part("tool_choice");
  const std::string type = choice.one_of("type", {"auto", "any", "tool", "none"});
  chat["tool_choice"] =
      type == "tool" ? chat_named_tool(choice) : Json(type == "any" ? "required" : type);
  chat["parallel_tool_calls"] = !choice.get<bool>("disable_parallel_tool_use").value_or(false);
}

void convert_thinking(const Fields& thinking, Json& chat) {
  const std::string type = thinking.one_of("type", {"enabled", "adaptive", "disabled"});
  // A budget is a target, and these models take their target as a level.
  const auto budget = thinking.get_within("budget_tokens", 1);
  chat["reasoning_effort"] = type == "disabled" ? "none"
                             : !budget          ? "medium"
                             : *budget < 4096   ? "low"
                             : *budget < 16384  ? "medium"
                                                : "high";
  chat["include_reasoning"] = thinking.get<std::string>("display") != "omitted";
}

/// Makes the body a chat request. Fields that chat has too, such as top_k and seed, stay.
void convert_to_chat(Json& body) {
  static const Json unsupported = parse_body(R"({"container": [], "mcp_servers": [[]], "n": [1]})");
  const Fields fields(body);
  fields.refuse_unsupported(unsupported);
  Json chat = Json::object();
  convert_messages(fields, chat);
  convert_tools(fields, chat);
  if (fields.find("thinking")) convert_thinking(fields.part("thinking"), chat);
  if (fields.find("output_format")) {
    chat["response_format"] = chat_schema_format(fields.part("output_format"));
  }
  if (fields.find("output_config")) {
    const Fields config = fields.part("output_config");
    if (config.find("format")) chat["response_format"] = chat_schema_format(config.part("format"));
    if (config.find("effort") && chat["reasoning_effort"] != "none") {
      chat["reasoning_effort"] = config.one_of("effort", {"low", "medium", "high", "xhigh", "max"});
    }
  }
  body.update(chat);
}

void write_error(JsonWriter& json, const Refusal& refusal) {
  json.key("error").object([&] {
    json.field("type", refusal.status >= 500   ? "api_error"
                       : refusal.status == 401 ? "authentication_error"
                       : refusal.status == 403 ? "permission_error"
                       : refusal.status == 404 ? "not_found_error"
                       : refusal.status == 413 ? "request_too_large"
                       : refusal.status == 429 ? "rate_limit_error"
                                               : "invalid_request_error");
    json.field("message", refusal.what());
  });
}

class AnthropicWriter final : public ItemWriter {
 public:
  AnthropicWriter(Pipeline& pipeline, ApiRequest request, GenerationContext context)
      : ItemWriter(pipeline, std::move(request), std::move(context)) {}

 private:
  void on_begin() override {
    write_event("message_start", [&](JsonWriter& json) {
      json.key("message");
      write_message(json, /*finished=*/false);
    });
  }

  void on_open(const Item& item) override {
    write_block_event("content_block_start",
                      [&](JsonWriter& json) { write_block(json.key("content_block"), item); });
  }

  void on_text(const Item& item, std::string_view text) override {
    if (item.kind == Kind::call) return write_delta("input_json_delta", "partial_json", text);
    if (item.kind == Kind::reasoning) return write_delta("thinking_delta", "thinking", text);
    write_delta("text_delta", "text", text);
  }

  void on_close(const Item& item) override {
    if (item.kind == Kind::reasoning) write_delta("signature_delta", "signature", item.id);
    write_block_event("content_block_stop", [](JsonWriter&) {});
  }

  void on_end() override {
    write_event("message_delta", [&](JsonWriter& json) {
      json.key("delta").object([&] { write_stop(json, /*finished=*/true); });
      write_usage(json.key("usage"));
    });
    write_event("message_stop", [](JsonWriter&) {});
  }

  void on_failure(const Refusal& failure) override {
    write_event("error", [&](JsonWriter& json) { write_error(json, failure); });
  }

  void write_whole(JsonWriter& json) const override { write_message(json, /*finished=*/true); }
  std::string error_body(const Refusal& failure) const override { return anthropic_error(failure); }

  void write_block_event(std::string_view type, const auto& write_members) {
    write_event(type, [&](JsonWriter& json) {
      json.field("index", items_.size() - 1);
      write_members(json);
    });
  }

  void write_delta(std::string_view type, std::string_view field, std::string_view text) {
    write_block_event("content_block_delta", [&](JsonWriter& json) {
      json.key("delta").object([&] {
        json.field("type", type);
        json.field(field, text);
      });
    });
  }

  void write_message(JsonWriter& json, bool finished) const {
    json.object([&] {
      json.field("id", "msg_" + id_);
      json.field("type", "message");
      json.field("role", "assistant");
      json.field("model", request_.model);
      json.key("content").array([&] {
        for (const Item& item : items_) write_block(json, item);
      });
      write_stop(json, finished);
      write_usage(json.key("usage"));
    });
  }

  void write_block(JsonWriter& json, const Item& item) const {
    json.object([&] {
      if (item.kind == Kind::call) {
        json.field("type", "tool_use");
        json.field("id", "toolu_" + item.id);
        json.field("name", item.name);
        // It must be an object, even if the model's arguments were cut off.
        json.key("input").raw(is_json_object(item.text) ? parse_body(item.text).dump() : "{}");
      } else if (item.kind == Kind::reasoning) {
        json.field("type", "thinking");
        json.field("thinking", item.text);
        // Clients drop thinking that has no signature. Nothing checks it when it comes back.
        json.field("signature", request_.stream ? "" : item.id);
      } else {
        json.field("type", "text");
        json.field("text", item.text);
      }
    });
  }

  void write_stop(JsonWriter& json, bool finished) const {
    const bool called = std::ranges::count(items_, Kind::call, &Item::kind) > 0;
    const char* reason = reply_.update.finish == FinishReason::length ? "max_tokens"
                         : reply_.stop_string                         ? "stop_sequence"
                         : called                                     ? "tool_use"
                                                                      : "end_turn";
    json.field("stop_reason", finished ? std::optional(reason) : std::nullopt);
    json.field("stop_sequence", finished ? reply_.stop_string : std::nullopt);
  }

  void write_usage(JsonWriter& json) const {
    json.object([&] {
      json.field("input_tokens", prompt_tokens() - reply_.update.cached_tokens);
      json.field("cache_read_input_tokens", reply_.update.cached_tokens);
      json.field("cache_creation_input_tokens", 0);
      json.field("output_tokens", reply_.update.tokens.size());
    });
  }
};

}  // namespace

ApiRequest read_anthropic_request(Json& body, const ServedModel& model) {
  Fields(body).at("max_tokens");
  convert_to_chat(body);
  ApiRequest request = read_chat_request(body, model);
  // Agents ask for the most that any model gives, and the context is the nearer limit.
  const auto room = model.context - std::ssize(request.text.prompts.front());
  if (request.text.max_tokens > room) request.text.max_tokens.reset();
  return request;
}

std::unique_ptr<BodyWriter> start_anthropic_reply(Pipeline& pipeline, ApiRequest request,
                                                  GenerationContext context) {
  return std::make_unique<AnthropicWriter>(pipeline, std::move(request), std::move(context));
}

std::string count_anthropic_tokens(Json& body, const ServedModel& model) {
  convert_to_chat(body);
  return fmt::format(R"({{"input_tokens":{}}})", read_chat_prompt(body, model).size());
}

std::string anthropic_error(const Refusal& refusal) {
  std::string body;
  JsonWriter json(body);
  json.object([&] {
    json.field("type", "error");
    write_error(json, refusal);
  });
  return body;
}

}  // namespace treadle
