#pragma once

#include "text/jinja/value.h"
#include "text/message_shape.h"

// From messages and tools as clients send them to what one template can render.
namespace treadle {

/// Throws InvalidArgument naming the field at fault. In the result:
/// - content is a string, with text parts and a refusal joined by line breaks, and null fields are
/// gone;
/// - call ids and the fields of user and tool messages have `Origin::literal`;
/// - `is_error` is visible in the content;
/// - assistant messages between calls and their results join the message with the calls;
/// - a developer message is a system message, and reasoning is under each name that templates read;
/// - a legacy `function_call` is a tool call, and a function message is a tool message;
/// - tool messages are ordered by `order_tool_results`;
/// - if `shape` rules out later system messages, they join the first;
/// - for harmony, the text beside a call joins its reasoning.
jinja::Value normalize_messages(const jinja::Value& messages, const MessageShape& shape);

/// None if there are no tools. For harmony, descriptions and the defaults of enums are strings.
jinja::Value normalize_tools(const jinja::Value& tools, const MessageShape& shape);

/// Makes each known role the checkpoint's own text, since templates build control tokens such as
/// <|user|> from it.
jinja::Value trust_roles(const jinja::Value& messages);

}  // namespace treadle
