#include "format/json_object.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/file.h"

namespace treadle {
namespace {

using nlohmann::json;

constexpr size_t kMaxFileBytes = size_t{64} << 20;
constexpr int kMaxDepth = 64;

/// Looks only at brackets and quotes, so that no tree is built for text that will be refused.
bool nests_too_deeply(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size() && depth <= kMaxDepth; ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (!quoted) depth += (c == '[' || c == '{') - (c == ']' || c == '}');
  }
  return depth > kMaxDepth;
}

std::string excerpt(const json& value) {
  constexpr size_t kLength = 80;
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() > kLength ? text.substr(0, kLength) + "..." : text;
}

template <class T>
bool within(const json& value, JsonObject::Range<T> range) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  if (std::is_integral_v<T> && number != std::trunc(number)) return false;
  return number >= static_cast<double>(range.low) && number <= static_cast<double>(range.high);
}

}  // namespace

void refuse_lfs_pointer(std::string_view start, const std::string& origin) {
  if (start.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the file itself: run `git lfs pull`", origin);
  }
}

JsonObject::JsonObject(std::shared_ptr<const json> value, std::string place)
    : value_(std::move(value)), place_(std::move(place)) {}

JsonObject JsonObject::parse(std::string_view text, const std::string& origin) {
  refuse_lfs_pointer(text, origin);
  if (nests_too_deeply(text)) fail("{}: JSON is nested more than {} deep", origin, kMaxDepth);
  std::shared_ptr<const json> value;
  try {
    value = std::make_shared<json>(json::parse(text));
  } catch (const json::parse_error& error) {
    fail("{}: invalid JSON at byte {}", origin, error.byte);
  } catch (const json::out_of_range&) {
    fail("{}: a number is out of range", origin);
  }
  if (!value->is_object()) fail("{}: expected a JSON object, found {}", origin, excerpt(*value));
  return {value, origin + ": "};
}

JsonObject JsonObject::read(const std::filesystem::path& path) {
  return parse(read_file(path, kMaxFileBytes), path.string());
}

const JsonObject& JsonObject::holder(std::string_view key) const {
  for (const JsonObject* object = this; object != nullptr; object = object->outer_.get()) {
    const auto field = object->value_->find(key);
    if (field != object->value_->end() && !field->is_null()) return *object;
  }
  return *this;
}

const json* JsonObject::find(std::string_view key) const {
  const json& fields = *holder(key).value_;
  const auto field = fields.find(key);
  return field == fields.end() || field->is_null() ? nullptr : &*field;
}

std::vector<const json*> JsonObject::items(std::string_view key) const {
  const json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_array()) return {value};
  std::vector<const json*> items;
  for (const json& item : *value) items.push_back(&item);
  return items;
}

void JsonObject::refuse(std::string_view key, std::string_view expected) const {
  const json* value = find(key);
  fail("{}{}: expected {}, found {}", holder(key).place_, key, expected,
       value != nullptr ? excerpt(*value) : "nothing");
}

std::vector<std::string> JsonObject::keys() const {
  std::vector<std::string> keys;
  for (const auto& field : value_->items()) keys.push_back(field.key());
  return keys;
}

int JsonObject::integer(std::string_view key, Range<int> range, std::optional<int> fallback) const {
  const json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value != nullptr && within(*value, range)) return value->get<int>();
  refuse(key, fmt::format("an integer from {} to {}", range.low, range.high));
}

double JsonObject::number(std::string_view key, Range<double> range,
                          std::optional<double> fallback) const {
  const json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value != nullptr && within(*value, range)) return value->get<double>();
  refuse(key, fmt::format("a number from {:g} to {:g}", range.low, range.high));
}

bool JsonObject::flag(std::string_view key, bool fallback) const {
  const json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) refuse(key, "true or false");
  return value->get<bool>();
}

std::string JsonObject::text(std::string_view key, std::optional<std::string> fallback) const {
  const json* value = find(key);
  if (value == nullptr && fallback) return std::move(*fallback);
  if (value == nullptr || !value->is_string()) refuse(key, "a string");
  return value->get<std::string>();
}

JsonObject JsonObject::object(std::string_view key) const {
  const json* value = find(key);
  if (value == nullptr || !value->is_object()) refuse(key, "an object");
  const JsonObject& parent = holder(key);
  return {std::shared_ptr<const json>(parent.value_, value),
          fmt::format("{}{}.", parent.place_, key)};
}

std::vector<int64_t> JsonObject::integers(std::string_view key, Range<int64_t> range) const {
  std::vector<int64_t> integers;
  for (const json* item : items(key)) {
    if (!within(*item, range)) {
      refuse(key, fmt::format("integers from {} to {}", range.low, range.high));
    }
    integers.push_back(item->get<int64_t>());
  }
  return integers;
}

std::vector<std::string> JsonObject::texts(std::string_view key) const {
  std::vector<std::string> texts;
  for (const json* item : items(key)) {
    if (!item->is_string()) refuse(key, "strings");
    texts.push_back(item->get<std::string>());
  }
  return texts;
}

std::vector<JsonObject> JsonObject::objects(std::string_view key) const {
  const JsonObject& parent = holder(key);
  std::vector<JsonObject> objects;
  for (const json* item : items(key)) {
    if (!item->is_object()) refuse(key, "objects");
    objects.push_back({std::shared_ptr<const json>(parent.value_, item),
                       fmt::format("{}{}.", parent.place_, key)});
  }
  return objects;
}

JsonObject JsonObject::over(const JsonObject& outer) const {
  JsonObject layered = *this;
  layered.outer_ = std::make_shared<JsonObject>(outer_ ? outer_->over(outer) : outer);
  return layered;
}

}  // namespace treadle
