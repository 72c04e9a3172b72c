#pragma once

#include <optional>
#include <span>
#include <string>

#include "text/grammar/pattern.h"

namespace treadle::grammar {

/// The regular expression for a JSON schema's `format`, if it is one that is known.
std::optional<std::string> format_regex(std::string_view format);

/// The texts of this length that match the regular expression, if there is one. Throws
/// InvalidArgument if the two cannot be enforced together.
Pattern string_pattern(Bounds length, const std::optional<std::string>& regex);
/// The same as a JSON string, quotes included.
Symbol json_string(Rules& rules, Bounds length = {}, const std::optional<std::string>& regex = {});

/// A JSON string that is none of these.
Symbol json_string_except(Rules& rules, std::span<const std::string> names);

/// A run of letters, digits and underscores that is none of these.
Symbol word_except(Rules& rules, std::span<const std::string> names);

}  // namespace treadle::grammar
