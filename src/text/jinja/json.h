#pragma once

#include <nlohmann/json_fwd.hpp>

#include "text/jinja/value.h"

// JSON as values. Every string, key or not, gets `origin`.
namespace treadle::jinja {

/// Throws InvalidArgument past kMaxValueDepth.
Value from_json(const nlohmann::ordered_json& json, Origin origin);
/// Undefined if `text` is not JSON, or is past the limits on a value.
Value parse_json(std::string_view text, Origin origin);

}  // namespace treadle::jinja
