#include "text/message_shape.h"

#include <algorithm>

namespace treadle {
namespace {

using namespace jinja;

constexpr const char* kCallId = "123456789";

Dict make_message(const char* role, const Value& content) {
  return {{"role", role}, {"content", content}};
}

Value make_call(const Value& arguments, const char* id = kCallId) {
  const Dict function{{"name", "f"}, {"arguments", arguments}};
  return Dict{{"id", id}, {"type", "function"}, {"function", function}};
}

Dict make_call_message(std::vector<Value> calls, const char* content = "") {
  return {{"role", "assistant"}, {"content", content}, {"tool_calls", List{std::move(calls)}}};
}

Dict make_result(const char* content) {
  return {{"role", "tool"}, {"content", content}, {"tool_call_id", kCallId}};
}

Dict copy_with(Dict message, const char* key, const Value& value) {
  message.set(key, value);
  return message;
}

/// Renders small conversations, and infers the shape from where their text appears.
class Prober {
 public:
  explicit Prober(const std::function<std::string(const Value&)>& render) : render_(render) {}

  MessageShape run() {
    probe_content("user", {make_message("user", "PROBE")});
    probe_content("assistant", {user_, make_message("assistant", "PROBE"), user_});
    probe_content("system", {make_message("system", "PROBE"), user_});
    probe_empty_answer();
    probe_reasoning();
    probe_calls();
    probe_results();
    shape_.late_system = shows({user_, assistant_, make_message("system", "PROBE"), user_});
    shape_.harmony = shows({user_, assistant_, user_}, "<|channel|>final<|message|>");
    return shape_;
  }

 private:
  std::string render(std::vector<Value> messages) const {
    return render_(shape_.convert_content_to_parts(List{std::move(messages)}));
  }

  bool shows(std::vector<Value> messages, std::string_view text = "PROBE") const {
    return render(std::move(messages)).contains(text);
  }

  /// Returns whether the content of `role` in `messages` is rendered in either form.
  bool probe_content(const char* role, const std::vector<Value>& messages) {
    if (shows(messages)) return true;
    const auto entry = shape_.roles_with_parts.insert(role).first;
    if (shows(messages)) return true;
    shape_.roles_with_parts.erase(entry);
    return false;
  }

  /// Ministral's template rejects an assistant's empty string, but not an empty text part.
  void probe_empty_answer() {
    const Dict empty = make_message("assistant", ""), next = make_message("user", "PROBE");
    if (shows({user_, empty, next})) return;
    const auto previous_roles = shape_.roles_with_parts;
    const std::string expected = render({user_, assistant_, next});
    shape_.roles_with_parts.insert("assistant");
    if (!shows({user_, empty, next}) || render({user_, assistant_, next}) != expected) {
      shape_.roles_with_parts = previous_roles;
    }
  }

  void probe_reasoning() {
    // A template that prints the list of parts itself escapes the line break.
    constexpr const char* kReasoning = "PROBE\nPROBE";
    Dict message = assistant_;
    for (const char* key : {"reasoning", "reasoning_content", "thinking"})
      message.set(key, kReasoning);
    if (shows({user_, message}, kReasoning)) return;
    shape_.reasoning_part = true;
    shape_.reasoning_part = shows({user_, message}, kReasoning);
  }

  void probe_calls() {
    const auto shows_calls = [&](std::vector<Value> calls) {
      return shows({user_, make_call_message(std::move(calls))});
    };
    const Value parsed = Dict{{"key", "PROBE"}};
    shape_.parsed_arguments = shows_calls({make_call(parsed)});
    shape_.broken_arguments = shows_calls({make_call("PROBE")});
    shape_.short_ids = shape_.parsed_arguments && !shows_calls({make_call(parsed, "long-call-id")});
    // A template that shows no calls at all has no need of them one by one.
    shape_.parallel_calls =
        (!shape_.parsed_arguments && !shape_.broken_arguments) ||
        shows_calls({make_empty_call(), make_call(shape_.parsed_arguments ? parsed : "PROBE")});
  }

  void probe_results() {
    const Value call = make_call_message({make_empty_call()});
    shape_.tool_results = probe_content("tool", {user_, call, make_result("PROBE")});
    shape_.orphan_results = shows({user_, make_result("PROBE")});

    const Dict result = make_result("RESULT");
    shape_.error_flag =
        render({user_, call, result}) != render({user_, call, copy_with(result, "is_error", true)});
    const auto shows_before_result = [&](std::vector<Value> messages) {
      messages.insert(messages.end(), {result, assistant_, user_});
      const std::string text = render(std::move(messages));
      return text.contains("RESULT") && text.find("PROBE") < text.find("RESULT");
    };
    shape_.separate_call_text =
        !shows_before_result({user_, make_call_message({make_empty_call()}, "PROBE")}) &&
        shows_before_result({user_, make_message("assistant", "PROBE"), call});
  }

  Value make_empty_call() const {
    return make_call(shape_.parsed_arguments ? Value(Dict()) : "{}");
  }

  const std::function<std::string(const Value&)>& render_;
  const Dict user_ = make_message("user", "u");
  const Dict assistant_ = make_message("assistant", "a");
  MessageShape shape_;
};

}  // namespace

MessageShape MessageShape::probe(const std::function<std::string(const Value&)>& render) {
  return Prober(render).run();
}

Value MessageShape::convert_content_to_parts(const Value& messages) const {
  if (roles_with_parts.empty() && !reasoning_part) return messages;
  List converted;
  for (const Value& item : messages.as_list().items) {
    const Dict& message = item.as_dict();
    const Value reasoning = reasoning_part ? message.get("reasoning") : Value();
    if (!reasoning.truthy() && !roles_with_parts.contains(message.get("role").as_view())) {
      converted.add(item);
      continue;
    }
    List parts;
    if (reasoning.truthy()) parts.add(Dict{{"type", "thinking"}, {"thinking", reasoning}});
    parts.add(Dict{{"type", "text"}, {"text", message.get("content")}});
    converted.add(copy_with(message, "content", std::move(parts)));
  }
  return converted;
}

}  // namespace treadle
