#include "base/json_parser.h"

#include <simdjson.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "base/error.h"

namespace treadle {
namespace {

using Json = nlohmann::ordered_json;

struct ValueCounts {
  void add(simdjson::dom::element element) {
    ++value_count;
    if (element.is_string() || element.is_array() || element.is_object()) ++allocation_count;
    if (element.is_array()) {
      for (const simdjson::dom::element item : simdjson::dom::array(element)) add(item);
    } else if (element.is_object()) {
      for (const auto [key, value] : simdjson::dom::object(element)) {
        ++value_count;
        ++allocation_count;
        add(value);
      }
    }
  }

  size_t value_count = 0;
  size_t allocation_count = 0;
};

/// Sorts the keys, because crafted ones could all collide in a hash table.
void check_unique_keys(simdjson::dom::object object, std::string_view subject) {
  std::vector<std::pair<size_t, std::string_view>> keys;
  keys.reserve(object.size());
  for (const auto [key, value] : object) keys.emplace_back(std::hash<std::string_view>()(key), key);
  std::ranges::sort(keys);
  if (const auto duplicate = std::ranges::adjacent_find(keys); duplicate != keys.end()) {
    fail<InvalidArgument>("{} has an object with two keys {:?}", subject,
                          duplicate->second.substr(0, 64));
  }
}

Json convert_element(simdjson::dom::element element, std::string_view subject) {
  using Type = simdjson::dom::element_type;
  switch (element.type()) {
    case Type::OBJECT: {
      const simdjson::dom::object source = element;
      Json::object_t members;
      members.reserve(source.size());
      check_unique_keys(source, subject);
      for (const auto [key, value] : source) {
        members.emplace_back(key, convert_element(value, subject));
      }
      return members;
    }
    case Type::ARRAY: {
      Json::array_t items;
      items.reserve(simdjson::dom::array(element).size());
      for (const simdjson::dom::element item : simdjson::dom::array(element)) {
        items.push_back(convert_element(item, subject));
      }
      return items;
    }
    case Type::STRING:
      return std::string_view(element);
    case Type::INT64:
      return static_cast<int64_t>(element);
    case Type::UINT64:
      return static_cast<uint64_t>(element);
    case Type::DOUBLE:
      return static_cast<double>(element);
    case Type::BIGINT: {
      // The same digits with a fraction are parsed as a double.
      return parse_json(fmt::format("{}.0", element.get_bigint().value()), subject);
    }
    case Type::BOOL:
      return static_cast<bool>(element);
    default:
      return nullptr;
  }
}

}  // namespace

Json parse_json(std::string_view text, std::string_view subject, const JsonParseOptions& options) {
  simdjson::dom::parser parser;
  parser.number_as_string(options.round_big_integers);
  simdjson::dom::element root;
  auto error = parser.allocate(text.size(), options.max_depth + 1);
  if (!error) error = parser.parse(text.data(), text.size()).get(root);
  if (error == simdjson::DEPTH_ERROR) {
    fail<InvalidArgument>("{} is nested deeper than {} levels", subject, options.max_depth);
  }
  if (error) {
    fail<InvalidArgument>("{} is not valid JSON ({})", subject, simdjson::error_message(error));
  }
  ValueCounts counts;
  counts.add(root);
  if (counts.value_count > options.max_value_count) {
    fail<InvalidArgument>("{} has {} JSON values and keys, over the limit of {}", subject,
                          counts.value_count, options.max_value_count);
  }
  if (counts.allocation_count > options.max_allocation_count) {
    fail<InvalidArgument>("{} has {} JSON strings, arrays and objects, over the limit of {}",
                          subject, counts.allocation_count, options.max_allocation_count);
  }
  return convert_element(root, subject);
}

}  // namespace treadle
