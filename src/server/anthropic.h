#pragma once

#include <memory>
#include <string>

#include "server/openai_request.h"
#include "server/service.h"

// Anthropic's Messages API. Whatever reads a body throws InvalidArgument.
namespace treadle {

ApiRequest read_anthropic_request(Json& body, const ServedModel& model);
/// Throws as Generation does.
std::unique_ptr<BodyWriter> start_anthropic_reply(Pipeline& pipeline, ApiRequest request,
                                                  GenerationContext context);

std::string count_anthropic_tokens(Json& body, const ServedModel& model);
std::string anthropic_error(const Refusal& refusal);

}  // namespace treadle
