#pragma once

#include <functional>
#include <set>
#include <string>

#include "text/jinja/value.h"

namespace treadle {

/// What a template needs. With the defaults it takes messages much as they come.
struct MessageShape {
  /// `render` gives a template's text for some messages, or nothing if it refuses them.
  static MessageShape probe(const std::function<std::string(const jinja::Value&)>& render);

  /// Converts each string `content` to a list of parts if `roles_with_parts` or `reasoning_part`
  /// requires it.
  jinja::Value convert_content_to_parts(const jinja::Value& messages) const;

  /// The roles whose content it reads only as a list of parts.
  std::set<std::string, std::less<>> roles_with_parts;
  /// It reads reasoning only from a content part of type `thinking`.
  bool reasoning_part = false;
  /// It wants a call's arguments as a dict, and not as JSON text.
  bool parsed_arguments = true;
  /// It also takes text that is not a JSON object, such as arguments that were cut off.
  bool broken_arguments = true;
  bool parallel_calls = true;
  /// It renders a system message that is not the first message.
  bool late_system = true;
  /// It renders the text of a message with calls, before their results, only as a separate message.
  bool separate_call_text = false;
  /// It renders a tool message that follows a call.
  bool tool_results = true;
  /// It renders a tool message that follows no call.
  bool orphan_results = true;
  /// It reads `is_error` of a tool message.
  bool error_flag = false;
  /// It takes only call ids of nine characters, as Mistral's do.
  bool short_ids = false;
  /// It is gpt-oss's: see normalize_messages and normalize_tools.
  bool harmony = false;
};

}  // namespace treadle
