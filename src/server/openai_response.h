#pragma once

#include <memory>
#include <string>

#include "server/openai_request.h"
#include "server/service.h"

namespace treadle {

/// Starts generating a chat completion or a completion. Throws as Generation does.
std::unique_ptr<BodyWriter> start_openai_reply(Pipeline& pipeline, ApiRequest request,
                                               GenerationContext context);

std::string openai_error(const Refusal& refusal);

}  // namespace treadle
