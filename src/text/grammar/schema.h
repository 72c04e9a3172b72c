#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/json_number.h"
#include "text/grammar/pattern.h"
#include "text/grammar/schema_index.h"

namespace treadle::grammar {

/// Sets of JSON's types, as bits.
namespace types {
inline constexpr int kNull = 1, kBoolean = 2, kInteger = 4, kFraction = 8, kString = 16;
inline constexpr int kArray = 32, kObject = 64, kNumber = kInteger | kFraction, kAll = 127;
}  // namespace types

int type_of(const Json& value);
/// Nothing unless it is one of the names that the keyword `type` takes.
std::optional<int> named_type(const Json& name);

/// Throws InvalidArgument if it is not JSON, or nests too deep.
Json parse_schema(std::string_view text);

/// What one value must satisfy: several parts of a JSON schema at once. Whatever is malformed, or
/// cannot be enforced, throws InvalidArgument and names the keyword.
class Schema {
 public:
  /// Allows anything. References are looked up in `document`, and work counts against the limits
  /// of `rules`. Both must outlive it.
  Schema(SchemaIndex& document, Rules& rules) : document_(&document), rules_(&rules) {}

  /// Also requires this part of the document, with what it refers to and its `allOf`.
  Schema& require(const Json& part);
  /// Equal for schemas made of the same parts.
  std::string identity() const;

  /// If an `anyOf` or a `oneOf` is still open, this schema with each of its branches.
  std::optional<std::vector<Schema>> branches() const;
  /// If there is a `const` or an `enum`, the values that satisfy it and the rest of the schema.
  std::optional<std::vector<const Json*>> values() const;

  /// The types allowed. If none is stated, those for which the schema has keywords.
  int likely_types() const;
  NumberRange range() const;
  Bounds string_length() const { return bounds("minLength", "maxLength"); }
  std::optional<std::string> regex() const;

  Bounds array_length() const { return bounds("minItems", "maxItems"); }
  /// So many leading items may have schemas of their own.
  int prefix_length() const;
  Schema item(int index) const;

  /// Those described, in order, and then any others that are required.
  std::vector<std::string> property_names() const;
  std::set<std::string> required_names() const;
  /// With no name, the schema of the properties that are not described.
  Schema property(const std::optional<std::string>& name) const;
  /// Whether a reply should be able to add such properties.
  bool invites_other_properties() const;

 private:
  std::vector<const Json*> all(const char* keyword) const;
  Bounds bounds(const char* least, const char* most) const;
  int allowed_types() const;
  int restricted_types() const;
  bool excludes(const Schema& other, bool by_properties) const;

  SchemaIndex* document_;
  Rules* rules_;
  std::vector<const Json*> parts_;   ///< Objects, or `false`.
  std::vector<const Json*> chosen_;  ///< The lists of branches of which it has taken one.
};

}  // namespace treadle::grammar
