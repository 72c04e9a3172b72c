#include "text/grammar/schema_index.h"

#include <charconv>
#include <nlohmann/json.hpp>
#include <ranges>
#include <string>

namespace treadle::grammar {
namespace {

constexpr size_t kMaxUnindexedKeyCount = 8;

}  // namespace

bool is_plain_pointer(std::string_view reference) {
  return reference.starts_with('#') && !reference.contains('%');
}

const Json* SchemaIndex::find_member(const Json& object, std::string_view key) {
  if (!object.is_object()) return nullptr;
  if (object.size() <= kMaxUnindexedKeyCount) {
    const auto member = object.find(key);
    return member == object.end() ? nullptr : &*member;
  }
  auto& members = members_[&object];
  if (members.empty()) {
    for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
      members.emplace(name, &value);
    }
  }
  const auto member = members.find(key);
  return member == members.end() ? nullptr : member->second;
}

const Json* SchemaIndex::find_reference(std::string_view reference) {
  if (reference == "#") return &root_;
  if (!is_plain_pointer(reference) || !reference.starts_with("#/")) return nullptr;
  const Json* value = &root_;
  for (const auto token : reference | std::views::split('/') | std::views::drop(1)) {
    value = find_child(*value, std::string_view(token));
    if (!value) break;
  }
  return value;
}

/// `token` is a reference token of RFC 6901.
const Json* SchemaIndex::find_child(const Json& parent, std::string_view token) {
  if (parent.is_array()) {
    size_t index = parent.size();
    std::from_chars(token.data(), token.data() + token.size(), index);
    return index < parent.size() && std::to_string(index) == token ? &parent[index] : nullptr;
  }
  std::string key;
  while (!token.empty()) {
    const bool is_escape = token[0] == '~';
    if (is_escape && !token.starts_with("~0") && !token.starts_with("~1")) return nullptr;
    key += token.starts_with("~1") ? '/' : token[0];
    token.remove_prefix(is_escape ? 2 : 1);
  }
  return find_member(parent, key);
}

}  // namespace treadle::grammar
