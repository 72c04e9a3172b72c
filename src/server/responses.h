#pragma once

#include <memory>

#include "server/openai_request.h"
#include "server/service.h"

// OpenAI's Responses API, without state: each request carries its whole conversation.
namespace treadle {

/// Throws InvalidArgument.
ApiRequest read_responses_request(Json& body, const ServedModel& model);
/// Throws as Generation does.
std::unique_ptr<BodyWriter> start_responses_reply(Pipeline& pipeline, ApiRequest request,
                                                  GenerationContext context);

}  // namespace treadle
