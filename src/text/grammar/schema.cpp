#include "text/grammar/schema.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "base/json_parser.h"
#include "text/grammar/json_string.h"

namespace treadle::grammar {
namespace {

using namespace types;

constexpr size_t kMostParts = 64;
constexpr size_t kMostExclusiveBranches = 128;

struct Keyword {
  int value;        ///< The types that its value may have. With none, it cannot be enforced.
  int applies = 0;  ///< The types that it restricts, if not all.
};

constexpr int kSchema = kObject | kBoolean;

/// Any other is an annotation, as the standard has it.
const std::map<std::string, Keyword> kKeywords = {
    {"$ref", {kString}},
    {"allOf", {kArray}},
    {"anyOf", {kArray}},
    {"oneOf", {kArray}},
    {"enum", {kArray}},
    {"type", {kString | kArray}},
    {"minimum", {kNumber, kNumber}},
    {"maximum", {kNumber, kNumber}},
    {"exclusiveMinimum", {kNumber, kNumber}},
    {"exclusiveMaximum", {kNumber, kNumber}},
    {"minLength", {kInteger, kString}},
    {"maxLength", {kInteger, kString}},
    {"pattern", {kString, kString}},
    {"format", {kString, kString}},
    {"items", {kSchema, kArray}},
    {"prefixItems", {kArray, kArray}},
    {"minItems", {kInteger, kArray}},
    {"maxItems", {kInteger, kArray}},
    {"properties", {kObject, kObject}},
    {"required", {kArray, kObject}},
    {"additionalProperties", {kSchema, kObject}},
    {"$dynamicRef", {}},
    {"$recursiveRef", {}},
    {"additionalItems", {}},
    {"contains", {}},
    {"dependencies", {}},
    {"dependentRequired", {}},
    {"dependentSchemas", {}},
    {"else", {}},
    {"if", {}},
    {"maxContains", {}},
    {"maxProperties", {}},
    {"minContains", {}},
    {"minProperties", {}},
    {"multipleOf", {}},
    {"not", {}},
    {"patternProperties", {}},
    {"propertyNames", {}},
    {"then", {}},
    {"unevaluatedItems", {}},
    {"unevaluatedProperties", {}},
    {"uniqueItems", {}},
};

int type_named(const Json& name) {
  if (const auto type = named_type(name)) return *type;
  fail<InvalidArgument>("the schema has an unknown type, {:.40}", name.dump());
}

/// Schema generators often write these, which every value satisfies.
bool restricts_nothing(std::string_view keyword, const Json& value) {
  return (keyword == "uniqueItems" && value == false) ||
         (keyword == "minProperties" && value == 0) ||
         (keyword == "propertyNames" && value == Json{{"type", "string"}});
}

void check_keywords(const Json& part) {
  for (const auto& [name, value] : part.items()) {
    const auto keyword = kKeywords.find(name);
    if (keyword == kKeywords.end() || restricts_nothing(name, value)) continue;
    const int expected = keyword->second.value;
    if (expected == 0) fail<InvalidArgument>("the schema keyword {} cannot be enforced", name);
    if ((expected & type_of(value)) == 0 || (expected == kInteger && value.get<double>() < 0) ||
        (name == "required" && !std::ranges::all_of(value, &Json::is_string))) {
      fail<InvalidArgument>("the schema keyword {} cannot be {:.40}", name, value.dump());
    }
  }
}

/// Whether a part below this one has an `$id`, against which its references would be resolved.
bool has_inner_id(const Json& part) {
  return part.is_structured() && std::ranges::any_of(part, [](const Json& inner) {
           return (inner.contains("$id") && inner["$id"].is_string()) || has_inner_id(inner);
         });
}

const Json& resolve(SchemaIndex& document, const std::string& reference) {
  if (const Json* part = document.find_reference(reference)) return *part;
  if (is_plain_pointer(reference)) {
    fail<InvalidArgument>("the $ref {:.80} points to nothing in the schema", reference);
  }
  fail<InvalidArgument>("the $ref {:.80} is not a plain pointer, such as #/$defs/name", reference);
}

/// Equal for equal values, whatever the order of their keys and however their numbers are written.
nlohmann::json canonical(const Json& value) { return nlohmann::json(value); }

}  // namespace

int type_of(const Json& value) {
  if (value.is_number()) return std::fmod(value.get<double>(), 1) == 0 ? kInteger : kFraction;
  if (value.is_structured()) return value.is_array() ? kArray : kObject;
  return value.is_string() ? kString : value.is_boolean() ? kBoolean : kNull;
}

std::optional<int> named_type(const Json& name) {
  for (const auto& [known, type] : {std::pair{"null", kNull},
                                    {"boolean", kBoolean},
                                    {"integer", kInteger},
                                    {"number", kNumber},
                                    {"string", kString},
                                    {"array", kArray},
                                    {"object", kObject}}) {
    if (name == known) return type;
  }
  return std::nullopt;
}

Json parse_schema(std::string_view text) {
  Json document = parse_json(text, "the schema", {.round_big_integers = true});
  if (has_inner_id(document) && document.dump().find(R"("$ref")") != std::string::npos) {
    fail<InvalidArgument>("$ref cannot be enforced in a schema that has an $id below its root");
  }
  return document;
}

Schema& Schema::require(const Json& part) {
  if (part == true || std::ranges::count(parts_, &part) > 0) return *this;
  if ((type_of(part) & kSchema) == 0) {
    fail<InvalidArgument>("a schema must be an object or a boolean, not {:.40}", part.dump());
  }
  if (parts_.size() == kMostParts) fail_too_large();
  parts_.push_back(&part);
  if (part == false) return *this;
  rules_->check_time();
  if (document_->mark_validated(part)) check_keywords(part);
  if (const Json* reference = document_->find_member(part, "$ref")) {
    require(resolve(*document_, reference->get_ref<const std::string&>()));
  }
  if (const Json* subschemas = document_->find_member(part, "allOf")) {
    for (const Json& inner : *subschemas) require(inner);
  }
  return *this;
}

std::string Schema::identity() const {
  std::set<const void*> members(chosen_.begin(), chosen_.end());
  for (const Json* part : parts_) {
    // Every reference to one definition can share its rule.
    const bool only_refers = part->size() == 1 && part->contains("$ref");
    if (!only_refers) members.insert(part);
  }
  return fmt::format("{}", fmt::join(members, " "));
}

std::vector<const Json*> Schema::all(const char* keyword) const {
  std::vector<const Json*> values;
  for (const Json* part : parts_) {
    if (const Json* value = document_->find_member(*part, keyword)) values.push_back(value);
  }
  return values;
}

std::optional<std::vector<Schema>> Schema::branches() const {
  for (const bool exclusive : {false, true}) {
    for (const Json* list : all(exclusive ? "oneOf" : "anyOf")) {
      if (std::ranges::count(chosen_, list) > 0) continue;
      if (exclusive && list->size() > kMostExclusiveBranches) fail_too_large();
      rules_->spend(list->size());
      std::vector<Schema> branches;
      for (const Json& part : *list) {
        Schema branch = *this;
        branch.require(part).chosen_.push_back(list);
        const auto is_apart = [&](const Schema& other) { return branch.excludes(other, true); };
        if (exclusive && !std::ranges::all_of(branches, is_apart)) {
          fail<InvalidArgument>(
              "oneOf can be enforced only if its branches differ in type, in const or enum, or in "
              "such a required property; use anyOf");
        }
        branches.push_back(std::move(branch));
      }
      return branches;
    }
  }
  return std::nullopt;
}

/// Whether it is plain that no value satisfies both.
bool Schema::excludes(const Schema& other, bool by_properties) const {
  rules_->check_time();
  Schema both = *this;
  for (const Json* part : other.parts_) both.require(*part);
  const int types = both.allowed_types();
  if (const auto values = both.values(); values ? values->empty() : types == 0) return true;
  return by_properties && types == kObject &&
         std::ranges::any_of(both.required_names(), [&](const std::string& name) {
           return property(name).excludes(other.property(name), false);
         });
}

std::optional<std::vector<const Json*>> Schema::values() const {
  std::vector<std::vector<const Json*>> lists;
  for (const Json* value : all("const")) lists.push_back({value});
  for (const Json* list : all("enum")) {
    lists.emplace_back();
    for (const Json& value : *list) lists.back().push_back(&value);
  }
  if (lists.empty()) return std::nullopt;
  std::vector<const Json*> values = lists[0];
  for (const auto& list : std::span(lists).subspan(1)) {
    std::set<nlohmann::json> others;
    for (const Json* value : list) others.insert(canonical(*value));
    std::erase_if(values, [&](const Json* value) { return !others.contains(canonical(*value)); });
  }

  const int types = allowed_types();
  const NumberRange numbers = range();
  const Bounds length = string_length();
  const bool has_regex = !all("pattern").empty() || !all("format").empty();
  const int unchecked = (has_regex ? kString : 0) | (restricted_types() & (kArray | kObject));
  std::erase_if(values, [&](const Json* value) {
    const int type = type_of(*value) & types;
    if ((type & unchecked) != 0) {
      fail<InvalidArgument>(
          "const and enum cannot be enforced together with pattern, format, or keywords for arrays "
          "and objects");
    }
    if (type != kString) return type == 0 || (value->is_number() && !numbers.contains(*value));
    const auto begins_character = [](char byte) { return (byte & 0xc0) != 0x80; };
    const auto count = std::ranges::count_if(value->get<std::string_view>(), begins_character);
    return count < length.least || count > length.most;
  });
  return values;
}

int Schema::allowed_types() const {
  int types = std::ranges::all_of(parts_, &Json::is_object) ? kAll : 0;
  for (const Json* names : all("type")) {
    int named = 0;
    for (const Json& name : *names) named |= type_named(name);
    types &= named;
  }
  return types;
}

int Schema::restricted_types() const {
  int types = 0;
  for (const auto& [name, keyword] : kKeywords) {
    if (keyword.applies != 0 && !all(name.c_str()).empty()) types |= keyword.applies;
  }
  return types;
}

int Schema::likely_types() const {
  const int types = allowed_types();
  const int restricted = types == kAll ? restricted_types() : 0;
  return restricted != 0 ? restricted : types;
}

NumberRange Schema::range() const {
  NumberRange range;
  for (const Json* bound : all("minimum")) range.at_least(*bound, false);
  for (const Json* bound : all("exclusiveMinimum")) range.at_least(*bound, true);
  for (const Json* bound : all("maximum")) range.at_most(*bound, false);
  for (const Json* bound : all("exclusiveMaximum")) range.at_most(*bound, true);
  for (const Json* format : all("format")) {
    if (*format != "int32") continue;
    range.at_least(INT32_MIN, false);
    range.at_most(INT32_MAX, false);
  }
  return range;
}

Bounds Schema::bounds(const char* least, const char* most) const {
  const auto count = [](const Json* value) {
    return static_cast<int>(std::min<double>(value->get<double>(), kUnbounded));
  };
  Bounds bounds;
  for (const Json* value : all(least)) bounds.least = std::max(bounds.least, count(value));
  for (const Json* value : all(most)) bounds.most = std::min(bounds.most, count(value));
  return bounds;
}

std::optional<std::string> Schema::regex() const {
  std::set<std::string> regexes;
  for (const Json* pattern : all("pattern")) regexes.insert(pattern->get<std::string>());
  for (const Json* format : all("format")) {
    const auto regex = format_regex(format->get<std::string_view>());
    if (!regex) fail<InvalidArgument>("the format {:.40} cannot be enforced", format->dump());
    regexes.insert(*regex);
  }
  if (regexes.size() > 1) {
    fail<InvalidArgument>("only one pattern or format can be enforced on a string");
  }
  return regexes.empty() ? std::nullopt : std::optional(*regexes.begin());
}

int Schema::prefix_length() const {
  size_t length = 0;
  for (const Json* prefix : all("prefixItems")) length = std::max(length, prefix->size());
  return static_cast<int>(length);
}

Schema Schema::item(int index) const {
  Schema item(*document_, *rules_);
  for (const Json* part : parts_) {
    const Json* prefix = document_->find_member(*part, "prefixItems");
    if (prefix && std::cmp_less(index, prefix->size())) {
      item.require((*prefix)[index]);
    } else if (const Json* items = document_->find_member(*part, "items")) {
      item.require(*items);
    }
  }
  return item;
}

std::vector<std::string> Schema::property_names() const {
  std::vector<std::string> names;
  std::set<std::string> seen;
  const auto add = [&](const std::string& name) {
    if (seen.insert(name).second) names.push_back(name);
  };
  for (const Json* properties : all("properties")) {
    for (const auto& [name, part] : properties->items()) add(name);
  }
  for (const std::string& name : required_names()) add(name);
  return names;
}

std::set<std::string> Schema::required_names() const {
  std::set<std::string> names;
  for (const Json* list : all("required")) {
    for (const Json& name : *list) names.insert(name.get<std::string>());
  }
  return names;
}

Schema Schema::property(const std::optional<std::string>& name) const {
  Schema property(*document_, *rules_);
  for (const Json* part : parts_) {
    const Json* properties = document_->find_member(*part, "properties");
    const Json* schema = name && properties ? document_->find_member(*properties, *name) : nullptr;
    if (!schema) schema = document_->find_member(*part, "additionalProperties");
    if (schema) property.require(*schema);
  }
  return property;
}

bool Schema::invites_other_properties() const {
  const auto describes = [](const Json* part) { return part->is_object() && !part->empty(); };
  return std::ranges::any_of(all("additionalProperties"), describes) ||
         (all("properties").empty() && all("required").empty());
}

}  // namespace treadle::grammar
