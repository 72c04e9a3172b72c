#pragma once

#include "families/model.h"
#include "format/json_object.h"

namespace treadle::families {

/// Sets `model.default_sampling` from the fields of a generation_config.json, and lists in
/// `model.ignored_generation_fields` those that would change the output but cannot be applied.
/// `model.end_tokens` must be set.
void apply_generation_config(const JsonObject& fields, Model& model);

}  // namespace treadle::families
