#pragma once

#include <string>
#include <string_view>

#include "engine/pipeline.h"

namespace treadle {

/// The pipeline's metrics in Prometheus's text format, under vLLM's names and labels.
std::string prometheus_text(const Pipeline& pipeline, std::string_view model_name);

}  // namespace treadle
