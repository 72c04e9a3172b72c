#pragma once

#include <vector>

#include "text/message_shape.h"

namespace treadle {

/// Puts each tool message after the call that it answers, in the order of the calls, because most
/// templates print no ids. `messages` have string content and validated calls.
/// - A result answers the latest call with its `tool_call_id`, unless that has a result and an
///   assistant message without calls follows it. Calls with one id in consecutive assistant
///   messages are answered in order. Any other result answers the first unanswered call of the
///   message before it.
/// - Several results for one call are joined. An unanswered call before an answered one gets a
///   result that says so.
/// - The calls of a message get distinct ids, and each result has the id of its call.
/// - If `shape` requires it, calls are split into one message each and separated from their text,
///   and a tool message that the template would drop becomes user text.
std::vector<jinja::Dict> order_tool_results(std::vector<jinja::Dict> messages,
                                            const MessageShape& shape);

}  // namespace treadle
