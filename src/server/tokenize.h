#pragma once

#include <string>

#include "server/openai_request.h"

// vLLM's /tokenize and /detokenize. Each returns the reply's body, or throws InvalidArgument.
namespace treadle {

std::string tokenize(Json& body, const ServedModel& model);
std::string detokenize(Json& body, const ServedModel& model);

}  // namespace treadle
