#include "server/constraint_fields.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cstring>
#include <nlohmann/json.hpp>
#include <unordered_set>

namespace treadle {
namespace {

using Answer = Constraint::Answer;

void set_answer(Answer answer, const Json& value, std::string_view field, Constraint& constraint) {
  if (constraint.answer != Answer::any) refuse_field(field, "cannot join another kind of format");
  constraint.answer = answer;
  if (answer == Answer::choice) {
    if (!value.is_array() || value.empty()) refuse_field(field, "must be an array of strings");
    for (const Json& text : value) constraint.choices.push_back(json_as<std::string>(text, field));
  } else if (answer == Answer::json_schema && !value.is_string()) {
    constraint.source = value.dump();
  } else if (answer != Answer::json_object) {
    constraint.source = json_as<std::string>(value, field);
  }
}

void read_response_format(const Fields& format, Constraint& constraint) {
  constexpr std::string_view kField = "response_format";
  const std::string type = format.one_of("type", {"text", "json_object", "json_schema"});
  // llama.cpp's clients put the schema beside the type.
  if (const Json* schema = format.find("schema")) {
    if (type == "text") format.refuse("schema", "cannot be used with the type text");
    set_answer(Answer::json_schema, *schema, kField, constraint);
  }
  if (format.find("json_schema") || (type == "json_schema" && !format.find("schema"))) {
    if (type == "text") format.refuse("json_schema", "cannot be used with the type text");
    set_answer(Answer::json_schema, format.part("json_schema").at("schema"), kField, constraint);
  }
  if (type == "json_object" && constraint.answer == Answer::any) {
    set_answer(Answer::json_object, {}, kField, constraint);
  }
}

/// vLLM has each of these twice: in structured_outputs, and with "guided_" before its name.
void read_kinds(const Fields& fields, const std::string& prefix, Constraint& constraint) {
  for (const auto& [name, answer] : {std::pair{"json", Answer::json_schema},
                                     {"regex", Answer::regex},
                                     {"choice", Answer::choice},
                                     {"grammar", Answer::grammar}}) {
    if (const Json* value = fields.find(prefix + name)) {
      set_answer(answer, *value, fields.path(prefix + name), constraint);
    }
  }
}

std::string function_name(const Fields& tool) {
  if (tool.find("type")) tool.one_of("type", {"function"});
  const Fields function = tool.part("function");
  std::string name = function.text("name");
  // A reply's parser could not read back a name with a space, a quote or a bracket in it.
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) || std::strchr("_-.:/", c); };
  if (name.empty() || name.size() > kMaxToolNameBytes || name.find('\0') != std::string::npos ||
      !std::ranges::all_of(name, is_plain)) {
    function.refuse("name",
                    fmt::format("must be 1 to {} letters, digits or _-.:/", kMaxToolNameBytes));
  }
  return name;
}

struct ToolChoice {
  std::string mode = "auto";
  std::optional<std::unordered_set<std::string>> names;  ///< Only these may be called.
  bool named = false;                                    ///< There is to be exactly one call.
};

ToolChoice read_tool_choice(const Fields& fields) {
  const Json* given = fields.find("tool_choice");
  if (!given) return {};
  if (!given->is_object()) return {fields.one_of("tool_choice", {"auto", "none", "required"})};
  const Fields choice = fields.part("tool_choice");
  if (choice.one_of("type", {"function", "allowed_tools"}) == "function") {
    return {"required", std::unordered_set{function_name(choice)}, true};
  }
  const Fields allowed = choice.part("allowed_tools");
  std::unordered_set<std::string> names;
  for (const Fields& tool : allowed.parts("tools")) names.insert(function_name(tool));
  return {allowed.one_of("mode", {"auto", "required"}), std::move(names)};
}

}  // namespace

void read_answer_format(const Fields& fields, Constraint& constraint) {
  if (fields.find("response_format")) {
    read_response_format(fields.part("response_format"), constraint);
  }
  read_kinds(fields, "guided_", constraint);
  if (!fields.find("structured_outputs")) return;
  static const Json unsupported = parse_body(R"({"structural_tag": [], "whitespace_pattern": [],
      "disable_any_whitespace": [false], "disable_additional_properties": [false]})");
  const Fields outputs = fields.part("structured_outputs");
  outputs.refuse_unsupported(unsupported);
  const Answer previous_answer = constraint.answer;
  read_kinds(outputs, "", constraint);
  if (outputs.get<bool>("json_object").value_or(false)) {
    set_answer(Answer::json_object, {}, outputs.path("json_object"), constraint);
  }
  if (constraint.answer == previous_answer) {
    refuse_field("structured_outputs", "needs one of json, regex, choice, grammar and json_object");
  }
}

Json read_tools(const Fields& fields, Constraint& constraint) {
  const ToolChoice choice = read_tool_choice(fields);
  fields.read("parallel_tool_calls", constraint.parallel_calls);
  if (choice.named) constraint.parallel_calls = false;
  constraint.call_required = choice.mode == "required";

  Json shown = Json::array();
  std::unordered_set<std::string> offered;
  for (const Fields& tool : fields.parts("tools")) {
    std::string name = function_name(tool);
    if (!offered.insert(name).second) refuse_field("tools", fmt::format("has two {:?}", name));
    const bool callable = choice.mode != "none" && (!choice.names || choice.names->contains(name));
    // Where a grammar picks the tool, the prompt stays as it was and its cached pages still serve.
    if (callable || constraint.call_required) shown.push_back(tool.json());
    if (!callable) continue;

    const Fields function = tool.part("function");
    const Json* schema = function.object("parameters");
    Constraint::Tool& added = constraint.tools.emplace_back(Constraint::Tool{std::move(name)});
    // A call that is forced follows its schema, unless the tool says that it is not strict.
    added.strict = function.get<bool>("strict").value_or(false);
    if (function.get<bool>("strict").value_or(constraint.call_required)) {
      added.parameters = schema
                             ? schema->dump()
                             : R"({"type":"object","properties":{},"additionalProperties":false})";
    }
  }
  if (choice.names && choice.names->size() != constraint.tools.size()) {
    refuse_field("tool_choice", "names a function that is not among the tools");
  }
  if (constraint.call_required && constraint.tools.empty()) {
    refuse_field("tool_choice", "asks for a call, but there are no tools");
  }
  return shown;
}

}  // namespace treadle
