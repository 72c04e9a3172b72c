#include "server/json_body.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/json_parser.h"

namespace treadle {
namespace {

void require(bool holds, const Json& value, std::string_view field, std::string_view expected) {
  if (holds) return;
  refuse_field(field, fmt::format("must be {}, not {}", expected,
                                  value.is_number() ? value.dump() : value.type_name()));
}

}  // namespace

Json parse_body(std::string_view body) {
  Json root;
  try {
    root = parse_json(
        body, "the body",
        {.max_depth = kMaxJsonDepth, .max_value_count = 1 << 22, .max_allocation_count = 1 << 20});
  } catch (const InvalidArgument& error) {
    throw Refusal(400, error.what());
  }
  if (!root.is_object()) throw Refusal(400, "the body must be a JSON object");
  return root;
}

bool is_json_object(std::string_view text) {
  try {
    return parse_body(text).is_object();
  } catch (const Refusal&) {
    return false;
  }
}

void refuse_field(std::string_view field, std::string_view complaint) {
  throw Refusal(400, fmt::format("{} {}", field, complaint), std::string(field));
}

template <>
bool json_as(const Json& value, std::string_view field) {
  require(value.is_boolean(), value, field, "true or false");
  return value.get<bool>();
}

template <>
int json_as(const Json& value, std::string_view field) {
  require(value.is_number(), value, field, "an integer");
  const auto number = value.get<double>();
  require(number == std::trunc(number), value, field, "an integer");
  require(std::abs(number) <= std::numeric_limits<int>::max(), value, field, "a 32-bit integer");
  return static_cast<int>(number);
}

template <>
uint64_t json_as(const Json& value, std::string_view field) {
  require(value.is_number_integer(), value, field, "an integer");
  return value.get<uint64_t>();
}

template <>
float json_as(const Json& value, std::string_view field) {
  require(value.is_number(), value, field, "a number");
  constexpr double kLargest = std::numeric_limits<float>::max();
  return static_cast<float>(std::clamp(value.get<double>(), -kLargest, kLargest));
}

template <>
std::string json_as(const Json& value, std::string_view field) {
  require(value.is_string(), value, field, "a string");
  return value.get<std::string>();
}

const Json* Fields::find(std::string_view name) const {
  const auto found = object_->find(name);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

void Fields::refuse(std::string_view name, std::string_view complaint) const {
  refuse_field(path(name), complaint);
}

void Fields::refuse_unsupported(const Json& unsupported) const {
  for (const auto& [name, neutral] : unsupported.get_ref<const Json::object_t&>()) {
    const Json* value = find(name);
    if (value && std::find(neutral.begin(), neutral.end(), *value) == neutral.end()) {
      refuse(name, "is not supported");
    }
  }
}

const Json* Fields::array(std::string_view name) const {
  const Json* value = find(name);
  if (value) require(value->is_array(), *value, path(name), "an array");
  return value;
}

const Json* Fields::object(std::string_view name) const {
  const Json* value = find(name);
  if (value) require(value->is_object(), *value, path(name), "an object");
  return value;
}

std::vector<Fields> Fields::parts(std::string_view name) const {
  std::vector<Fields> parts;
  const Json* items = array(name);
  if (!items) return parts;
  for (const Json& item : *items) {
    const std::string place = fmt::format("{}[{}]", path(name), parts.size());
    require(item.is_object(), item, place, "an object");
    parts.emplace_back(item, place + ".");
  }
  return parts;
}

std::optional<int> Fields::get_within(std::string_view name, int low, int high) const {
  const std::optional<int> number = get<int>(name);
  if (!number) return number;
  if (*number < low) refuse(name, fmt::format("must be at least {}, not {}", low, *number));
  if (*number > high) refuse(name, fmt::format("must be at most {}, not {}", high, *number));
  return number;
}

const Json& Fields::at(std::string_view name) const {
  const Json* value = find(name);
  if (!value) refuse(name, "is required");
  return *value;
}

Fields Fields::part(std::string_view name) const {
  at(name);
  return Fields(*object(name), path(name) + ".");
}

std::string Fields::text(std::string_view name) const {
  return json_as<std::string>(at(name), path(name));
}

std::string Fields::one_of(std::string_view name,
                           std::initializer_list<std::string_view> words) const {
  std::string word = text(name);
  if (std::ranges::count(words, word) == 0) {
    refuse(name,
           fmt::format("can be {}, but not {:?}", fmt::join(words, " or "), word.substr(0, 64)));
  }
  return word;
}

}  // namespace treadle
