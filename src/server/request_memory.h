#pragma once

#include <cstdint>

#include "engine/pipeline.h"
#include "server/openai_request.h"

// Estimates of the memory that a request takes, for the server's budgets.
namespace treadle {

/// What it holds until it finishes, apart from its output.
int64_t estimate_request_bytes(const ApiRequest& request);
/// `reservation` is an empty one of the response budget.
OutputBudget make_output_budget(const ApiRequest& request, Reservation reservation,
                                bool reader_accumulates);
/// Whether serialising its output so far may take milliseconds.
bool is_slow_to_serialise(const ApiRequest& request, const Generation& generation);

}  // namespace treadle
