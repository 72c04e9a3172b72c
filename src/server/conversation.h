#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "server/json_body.h"

// The other protocols become chat requests. This is what their adapters share.
namespace treadle {

/// Builds chat messages from a flat run of items. The assistant's reasoning, text and calls join
/// one message, until a second reasoning or text begins the next.
class Conversation {
 public:
  void add_text(std::string_view role, std::string text);
  void add_reasoning(std::string text);
  void add_call(std::string id, std::string name, std::string arguments);
  void add_result(std::string call_id, std::string text);

  Json messages = Json::array();

 private:
  /// The assistant's message in progress, unless it already has one of these fields.
  Json& assistant(std::initializer_list<std::string_view> unless);
};

/// The type of a part of some content, which must be one of these. Images and other media are
/// refused as such.
std::string part_type(const Fields& part, std::initializer_list<std::string_view> types);

/// A field that is a string, or an array of text parts of these types, which are joined by lines.
std::string joined_text(const Fields& fields, std::string_view name,
                        std::initializer_list<std::string_view> types);

/// A chat tool, from one that has its name, description and strictness beside its schema.
Json chat_tool(const Fields& tool, std::string_view schema_field);

/// A chat tool_choice that names one function.
Json chat_named_tool(const Fields& choice);

/// A chat response_format for the schema in `format`.
Json chat_schema_format(const Fields& format);

}  // namespace treadle
