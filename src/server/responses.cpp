#include "server/responses.h"

#include <algorithm>
#include <ctime>
#include <utility>

#include "server/conversation.h"
#include "server/item_writer.h"
#include "server/openai_response.h"

namespace treadle {
namespace {

void add_item(const Fields& item, Conversation& conversation) {
  const std::string type =
      item.find("type")
          ? item.one_of("type", {"message", "reasoning", "function_call", "function_call_output"})
          : "message";
  if (type == "message") {
    conversation.add_text(item.one_of("role", {"user", "assistant", "system", "developer"}),
                          joined_text(item, "content", {"input_text", "output_text", "refusal"}));
  } else if (type == "reasoning") {
    std::string text = joined_text(item, "content", {"reasoning_text", "text"});
    if (text.empty()) text = joined_text(item, "summary", {"summary_text"});
    conversation.add_reasoning(std::move(text));
  } else if (type == "function_call") {
    conversation.add_call(item.text("call_id"), item.text("name"), item.text("arguments"));
  } else {
    conversation.add_result(item.text("call_id"), joined_text(item, "output", {"input_text"}));
  }
}

Json convert_input(const Fields& fields) {
  Conversation conversation;
  if (auto text = fields.get<std::string>("instructions")) {
    conversation.add_text("system", std::move(*text));
  }
  if (fields.at("input").is_array()) {
    for (const Fields& item : fields.parts("input")) add_item(item, conversation);
  } else {
    conversation.add_text("user", fields.text("input"));
  }
  if (conversation.messages.empty()) fields.refuse("input", "must not be empty");
  return std::move(conversation.messages);
}

Json convert_tool_choice(const Fields& choice) {
  if (choice.one_of("type", {"function", "allowed_tools"}) == "function") {
    return chat_named_tool(choice);
  }
  Json allowed = {{"mode", choice.one_of("mode", {"auto", "required"})}};
  for (const Fields& tool : choice.parts("tools"))
    allowed["tools"].push_back(chat_named_tool(tool));
  return {{"type", "allowed_tools"}, {"allowed_tools", std::move(allowed)}};
}

void convert_text(const Fields& text, Json& chat) {
  if (text.find("verbosity")) text.one_of("verbosity", {"medium"});
  if (!text.find("format")) return;
  const Fields format = text.part("format");
  const std::string type = format.one_of("type", {"text", "json_object", "json_schema"});
  chat["response_format"] = type == "json_schema" ? chat_schema_format(format) : format.json();
}

/// The chat fields that take the place of this API's. Those that the two share need none.
Json chat_fields(const Fields& fields) {
  static const Json unsupported = parse_body(R"({"background": [false], "context_management": [[]],
      "conversation": [], "n": [1], "previous_response_id": [], "prompt": [], "top_logprobs": [0],
      "truncation": ["disabled"]})");
  fields.refuse_unsupported(unsupported);
  if (const Json* included = fields.array("include");
      included && std::count(included->begin(), included->end(), "message.output_text.logprobs")) {
    fields.refuse("include", "cannot have log-probabilities; chat completions do");
  }

  Json chat = {{"messages", convert_input(fields)}};
  for (const Fields& tool : fields.parts("tools")) {
    tool.one_of("type", {"function"});
    chat["tools"].push_back(chat_tool(tool, "parameters"));
  }
  if (const Json* choice = fields.find("tool_choice"); choice && choice->is_object()) {
    chat["tool_choice"] = convert_tool_choice(fields.part("tool_choice"));
  }
  if (fields.find("text")) convert_text(fields.part("text"), chat);
  if (fields.find("reasoning")) {
    if (const Json* effort = fields.part("reasoning").find("effort")) {
      chat["reasoning_effort"] = *effort;
    }
  }
  return chat;
}

/// The settings that a response repeats, as the members of a JSON object.
std::string repeated_settings(const Fields& fields) {
  Json settings = parse_body(R"({"instructions": null, "max_output_tokens": null, "metadata": {},
      "parallel_tool_calls": true, "reasoning": null, "text": {"format": {"type": "text"}},
      "tool_choice": "auto", "tools": []})");
  for (auto& [name, value] : settings.get_ref<Json::object_t&>()) {
    if (const Json* given = fields.find(name)) value = *given;
  }
  for (Json& tool : settings["tools"]) {
    tool.emplace("parameters", nullptr);
    tool.emplace("strict", nullptr);
  }
  const std::string text = settings.dump();
  return text.substr(1, text.size() - 2);
}

class ResponsesWriter final : public ItemWriter {
 public:
  ResponsesWriter(Pipeline& pipeline, ApiRequest request, GenerationContext context)
      : ItemWriter(pipeline, std::move(request), std::move(context)) {}

 private:
  void on_begin() override {
    write_response_event("response.created", "in_progress");
    write_response_event("response.in_progress", "in_progress");
  }

  void on_open(const Item& item) override {
    write_item_event("response.output_item.added", item, /*open=*/true);
    if (item.kind != Kind::call) write_part_event("response.content_part.added", item);
  }

  void on_text(const Item& item, std::string_view text) override {
    write_text_event(item, ".delta", [&](JsonWriter& json) { json.field("delta", text); });
  }

  void on_close(const Item& item) override {
    write_text_event(item, ".done", [&](JsonWriter& json) {
      if (item.kind == Kind::call) json.field("name", item.name);
      json.field(item.kind == Kind::call ? "arguments" : "text", item.text);
    });
    if (item.kind != Kind::call) write_part_event("response.content_part.done", item);
    write_item_event("response.output_item.done", item, /*open=*/false);
  }

  void on_end() override { write_response_event("response." + last_status(), last_status()); }

  void on_failure(const Refusal& failure) override {
    failure_ = failure;
    write_response_event("response.failed", "failed");
  }

  void write_whole(JsonWriter& json) const override { write_response(json, last_status()); }
  std::string error_body(const Refusal& failure) const override { return openai_error(failure); }

  std::string last_status() const {
    return reply_.update.finish == FinishReason::length ? "incomplete" : "completed";
  }

  static std::string item_id(const Item& item) {
    return (item.kind == Kind::call        ? "fc_"
            : item.kind == Kind::reasoning ? "rs_"
                                           : "msg_") +
           item.id;
  }

  void write_numbered(std::string_view type, const auto& write_members) {
    write_event(type, [&](JsonWriter& json) {
      json.field("sequence_number", events_written_++);
      write_members(json);
    });
  }

  void write_response_event(std::string_view type, std::string_view status) {
    write_numbered(type, [&](JsonWriter& json) { write_response(json.key("response"), status); });
  }

  void write_item_event(std::string_view type, const Item& item, bool open) {
    write_numbered(type, [&](JsonWriter& json) {
      json.field("output_index", items_.size() - 1);
      write_item(json.key("item"), item, open);
    });
  }

  void write_place(JsonWriter& json, const Item& item) const {
    json.field("item_id", item_id(item));
    json.field("output_index", items_.size() - 1);
    if (item.kind != Kind::call) json.field("content_index", 0);
  }

  void write_part_event(std::string_view type, const Item& item) {
    write_numbered(type, [&](JsonWriter& json) {
      write_place(json, item);
      write_part(json.key("part"), item);
    });
  }

  void write_text_event(const Item& item, const char* stage, const auto& write_members) {
    const std::string stem = item.kind == Kind::call        ? "response.function_call_arguments"
                             : item.kind == Kind::reasoning ? "response.reasoning_text"
                                                            : "response.output_text";
    write_numbered(stem + stage, [&](JsonWriter& json) {
      write_place(json, item);
      write_members(json);
      if (item.kind == Kind::content) json.key("logprobs").raw("[]");
    });
  }

  static void write_part(JsonWriter& json, const Item& item) {
    json.object([&] {
      json.field("type", item.kind == Kind::reasoning ? "reasoning_text" : "output_text");
      json.field("text", item.text);
      if (item.kind == Kind::content) json.raw(R"("annotations":[],"logprobs":[])");
    });
  }

  static void write_item(JsonWriter& json, const Item& item, bool open) {
    json.object([&] {
      json.field("id", item_id(item));
      json.field("status", open ? "in_progress" : item.complete ? "completed" : "incomplete");
      if (item.kind == Kind::call) {
        json.field("type", "function_call");
        json.field("call_id", "call_" + item.id);
        json.field("name", item.name);
        json.field("arguments", item.text);
        return;
      }
      json.raw(item.kind == Kind::reasoning ? R"("type":"reasoning","summary":[])"
                                            : R"("type":"message","role":"assistant")");
      json.key("content").array([&] {
        if (!open) write_part(json, item);
      });
    });
  }

  void write_response(JsonWriter& json, std::string_view status) const {
    json.object([&] {
      json.field("id", "resp_" + id_);
      json.field("object", "response");
      json.field("created_at", created_);
      json.field("model", request_.model);
      json.field("status", status);
      json.key("incomplete_details")
          .raw(status == "incomplete" ? R"({"reason":"max_output_tokens"})" : "null");
      write_failure(json.key("error"));
      json.key("output").array([&] {
        for (const Item& item : items_) write_item(json, item, /*open=*/false);
      });
      json.field("temperature", request_.text.sampling.temperature);
      json.field("top_p", request_.text.sampling.top_p);
      json.raw(R"("store":false,"truncation":"disabled")");
      json.raw(request_.repeated_settings);
      if (status != "in_progress") write_usage(json.key("usage"));
    });
  }

  void write_failure(JsonWriter& json) const {
    if (!failure_) return json.value(nullptr);
    json.object([&] {
      json.field("code", failure_->status == 400   ? "invalid_prompt"
                         : failure_->status == 429 ? "rate_limit_exceeded"
                                                   : "server_error");
      json.field("message", failure_->what());
    });
  }

  void write_usage(JsonWriter& json) const {
    json.object([&] {
      json.field("input_tokens", prompt_tokens());
      json.key("input_tokens_details").object([&] {
        json.field("cached_tokens", reply_.update.cached_tokens);
        json.field("cache_write_tokens", 0);
      });
      json.field("output_tokens", reply_.update.tokens.size());
      json.key("output_tokens_details").object([&] {
        json.field("reasoning_tokens", reply_.reasoning_tokens);
      });
      json.field("total_tokens", prompt_tokens() + reply_.update.tokens.size());
    });
  }

  const std::time_t created_ = std::time(nullptr);
  int events_written_ = 0;
  std::optional<Refusal> failure_;
};

}  // namespace

ApiRequest read_responses_request(Json& body, const ServedModel& model) {
  const Json chat = chat_fields(Fields(body));
  std::string settings = repeated_settings(Fields(body));
  body.update(chat);
  ApiRequest request = read_chat_request(body, model);
  request.repeated_settings = std::move(settings);
  return request;
}

std::unique_ptr<BodyWriter> start_responses_reply(Pipeline& pipeline, ApiRequest request,
                                                  GenerationContext context) {
  return std::make_unique<ResponsesWriter>(pipeline, std::move(request), std::move(context));
}

}  // namespace treadle
