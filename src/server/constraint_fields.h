#pragma once

#include "server/json_body.h"
#include "text/grammar.h"

// The fields of an OpenAI request that bind the reply. Each function throws a Refusal.
namespace treadle {

inline constexpr size_t kMaxToolNameBytes = 128;

/// Reads response_format, and vLLM's structured_outputs and guided_* fields.
void read_answer_format(const Fields& fields, Constraint& constraint);

/// Reads tools, tool_choice and parallel_tool_calls, and returns the tools that the model is to be
/// told of: an array, which may be empty.
Json read_tools(const Fields& fields, Constraint& constraint);

}  // namespace treadle
