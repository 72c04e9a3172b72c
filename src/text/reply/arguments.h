#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

// From arguments that a model wrote without JSON's quotes, to JSON.
namespace treadle {

namespace grammar {
class SchemaIndex;
}

inline constexpr std::string_view kWhiteSpace = " \n\r\t";

std::string_view trimmed(std::string_view text);

/// The inside of the JSON string for this text, which may be cut at any byte.
std::string escaped(std::string_view text);

/// The types, as bits of `grammar::types`, that an object's schema allows a property; with no name,
/// one that it does not describe. It takes any schema: what it cannot read allows every type.
int parameter_types(grammar::SchemaIndex& schema, const std::optional<std::string>& name);

/// The JSON value that bare text spells, if that has one of these types and is no string; or else
/// the text as a JSON string. Python's True, False and None count.
std::string typed_value(std::string_view text, int types);

}  // namespace treadle
