#pragma once

#include <string>

#include "format/json_object.h"
#include "model/spec.h"

namespace treadle::families {

/// The rotation for layers of one type, such as "full_attention". If it may be `partial`, it has
/// frequencies only for the leading dimensions that `partial_rotary_factor` asks for.
Rope read_rope(const JsonObject& config, const std::string& layer_type, int head_size,
               bool partial);

}  // namespace treadle::families
