#include "text/messages.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "text/jinja/json.h"
#include "text/jinja/limits.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/tool_results.h"

namespace treadle {
namespace {

using namespace jinja;

constexpr std::string_view kRoles[] = {"system", "developer", "user", "assistant", "tool"};
constexpr std::string_view kReasoningFields[] = {"reasoning", "reasoning_content", "thinking"};
constexpr std::string_view kAssistantFields[] = {"tool_calls", "function_call", "refusal"};
constexpr std::string_view kToolFields[] = {"is_error"};
constexpr std::string_view kMediaFields[] = {"images", "audio", "audios", "videos"};
/// What Mistral's, DeepSeek's and Moonshot's APIs have in place of `continue_final_message`.
constexpr std::string_view kPrefillFields[] = {"prefix", "partial"};

bool is_role(const Value& role) {
  return role.is(Type::text) && std::ranges::count(kRoles, role.as_view()) > 0;
}

const Value& require(const Value& value, Type type, std::string_view field) {
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): as std::max does.
  if (value.is(type)) return value;
  const auto expected = type == Type::text      ? "a string"
                        : type == Type::list    ? "an array"
                        : type == Type::boolean ? "true or false"
                                                : "an object";
  fail<InvalidArgument>("{}: expected {}, found {}", field, expected,
                        value.is_defined() ? value.type_name() : "nothing");
}

/// The fields of an object that are not null.
Dict fields_of(const Value& object, std::string_view field) {
  Dict fields;
  for (const auto& [key, value] : require(object, Type::dict, field).as_dict().entries()) {
    if (!value.is(Type::none)) fields.set(key, value);
  }
  return fields;
}

Value join_paragraphs(std::vector<Value> texts) {
  std::erase_if(texts, [](const Value& text) { return !text.truthy(); });
  return join(texts, Text("\n\n"));
}

Value text_of(const Value& content, const std::string& field) {
  if (!content.is_defined()) return "";
  if (!content.is(Type::list)) return require(content, Type::text, field);
  std::vector<Value> texts;
  for (const Value& item : content.as_list().items) {
    const std::string place = fmt::format("{}[{}]", field, texts.size());
    const Dict part = fields_of(item, place);
    const std::string type(require(part.get("type"), Type::text, place + ".type").as_view());
    if (type != "text" && type != "refusal") {
      fail<InvalidArgument>("{}.type: only text is supported, found '{:.40}'", place, type);
    }
    texts.push_back(require(part.get(type), Type::text, fmt::format("{}.{}", place, type)));
  }
  return join(texts, Text("\n"));
}

Value shape_arguments(const Value& given, const MessageShape& shape) {
  const Value arguments = given.truthy() ? given : Dict();
  Value text = arguments.is(Type::text) ? arguments : to_json(arguments);
  if (!shape.parsed_arguments) return text;
  Value parsed = parse_json(text.as_view(), Origin::request);
  // Half of the depth is left for the message around it, and for the template.
  if (parsed.is(Type::dict) && parsed.depth() <= kMaxValueDepth / 2) return parsed;
  return shape.broken_arguments ? text : Dict{{"arguments", text}};
}

/// The fields of a function, with `edit` applied.
Dict read_function(const Value& given, const std::string& field, auto edit) {
  Dict function = fields_of(given, field);
  require(function.get("name"), Type::text, field + ".name");
  edit(function);
  return function;
}

/// A tool or a call, with `edit` applied to the fields of its function.
Value edit_function(const Value& item, const std::string& field, auto edit) {
  Dict wrapper = fields_of(item, field);
  wrapper.set("function", read_function(wrapper.get("function"), field + ".function", edit));
  if (!wrapper.get("type").is_defined()) wrapper.set("type", "function");
  return wrapper;
}

List edit_functions(const Value& items, const std::string& field, auto edit) {
  List edited;
  if (!items.is_defined() || items.is(Type::none)) return edited;
  for (const Value& item : require(items, Type::list, field).as_list().items) {
    edited.add(edit_function(item, fmt::format("{}[{}]", field, edited.items.size()), edit));
  }
  return edited;
}

/// An id of the one length that Mistral's templates take. Equal ids stay equal.
void shorten_id(Dict& owner, const char* key) {
  constexpr size_t kLength = 9;
  const Value id = owner.get(key);
  if (!id.is(Type::text) || length_of(id) == kLength) return;
  const std::string digits = fmt::format("{:016x}", std::hash<std::string_view>()(id.as_view()));
  owner.set(key, Text(digits.substr(0, kLength), Origin::request));
}

/// Makes chat tags ordinary text in every string of `value`.
Value mark_literal(const Value& value) {
  if (value.is(Type::text)) return Text(value.as_view(), Origin::literal);
  if (value.is(Type::list)) {
    List marked;
    for (const Value& item : value.as_list().items) marked.add(mark_literal(item));
    return marked;
  }
  if (!value.is(Type::dict)) return value;
  Dict marked;
  for (const auto& [key, item] : value.as_dict().entries()) {
    marked.set(mark_literal(key), mark_literal(item));
  }
  return marked;
}

Value read_role(const Dict& fields, const std::string& field) {
  Value role = require(fields.get("role"), Type::text, field + ".role");
  if (role == "developer") return "system";
  if (role == "function") return "tool";
  if (!is_role(role)) {
    fail<InvalidArgument>("{}.role: expected one of {}, found '{:.40}'", field,
                          fmt::join(kRoles, ", "), role.as_view());
  }
  return role;
}

/// Rejects the fields that would change the result and that no template would render.
void reject_unsupported_fields(const Dict& fields, const Value& role, const std::string& field) {
  const auto reject = [&](std::span<const std::string_view> keys, std::string_view reason) {
    for (const std::string_view key : keys) {
      if (fields.get(key).truthy()) fail<InvalidArgument>("{}.{}: {}", field, key, reason);
    }
  };
  reject(kMediaFields, "only text is supported");
  reject(kPrefillFields, "not supported; set continue_final_message in the request");
  if (role != "tool") reject(kToolFields, "only a tool message can have this field");
  if (role != "assistant") {
    reject(kAssistantFields, "only an assistant message can have this field");
    reject(kReasoningFields, "only an assistant message can have this field");
  }
}

/// Whether one of `calls` has the name and the arguments of `function`, however they are formatted.
bool contains_call(const List& calls, const Dict& function) {
  const auto parse_arguments = [](const Dict& owner) {
    return shape_arguments(owner.get("arguments"), {.parsed_arguments = true});
  };
  const Value arguments = parse_arguments(function);
  return std::ranges::any_of(calls.items, [&](const Value& call) {
    const Dict other = call.as_dict().get("function").as_dict();
    return other.get("name") == function.get("name") && parse_arguments(other) == arguments;
  });
}

List read_calls(const Dict& fields, const std::string& field, const MessageShape& shape) {
  const auto edit = [&](Dict& function) {
    function.set("arguments", shape_arguments(function.get("arguments"), shape));
  };
  List calls = edit_functions(fields.get("tool_calls"), field + ".tool_calls", edit);
  if (const Value legacy = fields.get("function_call"); legacy.truthy()) {
    const Dict function = read_function(legacy, field + ".function_call", edit);
    if (calls.items.empty()) {
      calls.add(Dict{{"type", "function"}, {"function", function}});
    } else if (!contains_call(calls, function)) {
      fail<InvalidArgument>("{}.function_call: cannot be combined with other calls in tool_calls",
                            field);
    }
  }
  for (Value& given : calls.items) {
    Dict call = given.as_dict();
    // The results of the call get this id.
    if (const Value id = call.get("id"); id.is_defined()) call.set("id", mark_literal(id));
    if (shape.short_ids) {
      shorten_id(call, "id");
      // These templates print the function as it is, and some clients put its name last.
      const Dict function = call.get("function").as_dict();
      call.set("function",
               Dict{{"name", function.get("name")}, {"arguments", function.get("arguments")}});
    }
    given = std::move(call);
  }
  return calls;
}

Value read_content(const Dict& fields, const std::string& field, const MessageShape& shape) {
  Value content = text_of(fields.get("content"), field + ".content");
  if (const Value refusal = fields.get("refusal"); refusal.truthy()) {
    content = join_paragraphs({content, require(refusal, Type::text, field + ".refusal")});
  }
  const Value is_error = fields.get("is_error");
  if (is_error.is_defined() && require(is_error, Type::boolean, field + ".is_error").truthy() &&
      !shape.error_flag) {
    content = apply(Operator::add, "Error: ", content);
  }
  return content;
}

bool has_calls(const Dict& message) { return message.get("tool_calls").is_defined(); }

/// `message` must have its role and its calls.
void set_text(Dict& message, Value content, Value reasoning, const MessageShape& shape) {
  if (shape.harmony && message.get("role") == "assistant") {
    if (has_calls(message)) reasoning = join_paragraphs({reasoning, std::exchange(content, "")});
    // The template raises an exception if it finds a channel tag in these.
    content = mark_literal(content);
    reasoning = mark_literal(reasoning);
  }
  message.set("content", content);
  for (const std::string_view name : kReasoningFields) {
    if (reasoning.truthy()) message.set(Text(name), reasoning);
  }
}

Dict normalize_message(const Value& given, const std::string& field, const MessageShape& shape) {
  const Dict fields = fields_of(given, field);
  const Value role = read_role(fields, field);
  reject_unsupported_fields(fields, role, field);
  const List calls = read_calls(fields, field, shape);
  const Value content = read_content(fields, field, shape);
  Value reasoning = "";

  Dict message;
  for (const auto& [key, value] : fields.entries()) {
    if (std::ranges::contains(kReasoningFields, key.as_view())) {
      if (!reasoning.truthy())
        reasoning = text_of(value, fmt::format("{}.{}", field, key.as_view()));
    } else if (!std::ranges::contains(kAssistantFields, key.as_view())) {
      message.set(key, value);
    }
  }
  if (shape.short_ids) shorten_id(message, "tool_call_id");
  message.set("role", role);
  message.set("content", content);
  if (!calls.items.empty()) message.set("tool_calls", calls);
  set_text(message, content, reasoning, shape);
  if (role == "user" || role == "tool") {
    message = mark_literal(std::move(message)).as_dict();
    message.set("role", role);
  }
  return message;
}

/// Moves the text of the assistant messages in `messages` into the first, and clears the others.
void merge_assistant_text(std::span<Dict> messages, const MessageShape& shape) {
  std::vector<Value> contents, reasonings;
  for (Dict& message : messages) {
    if (message.get("role") != "assistant") continue;
    contents.push_back(message.get("content"));
    reasonings.push_back(message.get("reasoning"));
    if (!has_calls(message)) message.clear();
  }
  if (contents.size() < 2) return;
  set_text(messages[0], join_paragraphs(std::move(contents)),
           join_paragraphs(std::move(reasonings)), shape);
}

/// Some clients send the text of a turn as a message between its calls and their results.
/// Templates need the results directly after the calls, so that text joins the calls' message.
void merge_text_into_calls(std::vector<Dict>& messages, const MessageShape& shape) {
  size_t unanswered_count = 0;
  std::span<Dict> exchange;  // From the last message with calls to its last result.
  for (Dict& message : messages) {
    if (has_calls(message)) {
      merge_assistant_text(std::exchange(exchange, {&message, 1}), shape);
      unanswered_count += message.get("tool_calls").as_list().items.size();
    } else if (message.get("role") == "tool" && unanswered_count > 0) {
      --unanswered_count;
      exchange = {exchange.data(), &message + 1};
    } else if (message.get("role") != "assistant") {
      unanswered_count = 0;
    }
  }
  merge_assistant_text(exchange, shape);
  std::erase_if(messages, [](const Dict& message) { return message.entries().empty(); });
}

bool is_instruction(const Dict& message) { return message.get("role") == "system"; }

void gather_instructions(std::vector<Dict>& messages) {
  const auto others = std::ranges::stable_partition(messages, is_instruction).begin();
  if (others - messages.begin() < 2) return;
  std::vector<Value> texts;
  for (const Dict& message : std::span(messages.begin(), others))
    texts.push_back(message.get("content"));
  messages[0].set("content", join_paragraphs(std::move(texts)));
  messages.erase(messages.begin() + 1, others);
}

/// gpt-oss's template adds these to a string without converting them.
void spell_out_for_harmony(Dict& function) {
  if (!function.get("description").is_defined()) function.set("description", "");
  const Value schema = function.get("parameters");
  if (!schema.is(Type::dict) || !schema.as_dict().get("properties").is(Type::dict)) return;
  Dict parameters = schema.as_dict();
  const Value originals = parameters.get("properties");
  Dict properties = originals.as_dict();
  for (const auto& [name, given] : originals.as_dict().entries()) {
    if (!given.is(Type::dict)) continue;
    Dict property = given.as_dict();
    const Value fallback = property.get("default");
    if (fallback.is_defined() && !fallback.is(Type::text) &&
        (property.get("enum").truthy() || property.get("oneOf").truthy())) {
      property.set("default", to_json(fallback));
      properties.set(name, std::move(property));
    }
  }
  parameters.set("properties", std::move(properties));
  function.set("parameters", std::move(parameters));
}

}  // namespace

Value normalize_messages(const Value& given, const MessageShape& shape) {
  std::vector<Dict> messages;
  for (size_t index = 0;
       const Value& message : require(given, Type::list, "messages").as_list().items) {
    messages.push_back(normalize_message(message, fmt::format("messages[{}]", index++), shape));
  }
  if (messages.empty()) fail<InvalidArgument>("messages: expected at least one, found none");
  if (!shape.late_system) gather_instructions(messages);
  merge_text_into_calls(messages, shape);

  List out;
  for (Dict& message : order_tool_results(std::move(messages), shape)) out.add(std::move(message));
  return out;
}

Value normalize_tools(const Value& tools, const MessageShape& shape) {
  List edited = edit_functions(tools, "tools", [&](Dict& function) {
    if (shape.harmony) spell_out_for_harmony(function);
  });
  return edited.items.empty() ? Value(None{}) : std::move(edited);
}

Value trust_roles(const Value& messages) {
  List trusted;
  for (const Value& given : require(messages, Type::list, "messages").as_list().items) {
    Dict message = require(given, Type::dict, "a message").as_dict();
    if (const Value role = message.get("role"); is_role(role))
      message.set("role", Text(role.as_view()));
    trusted.add(std::move(message));
  }
  return trusted;
}

}  // namespace treadle
