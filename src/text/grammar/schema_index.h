#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

namespace treadle::grammar {

using Json = nlohmann::ordered_json;

/// Constant-time lookups in a schema document, whose own are linear in the keys of an object.
class SchemaIndex {
 public:
  /// `root` must outlive the index.
  explicit SchemaIndex(const Json& root) : root_(root) {}

  const Json& get_root() const { return root_; }
  /// Null unless `object`, a value in the document, is an object that has `key`.
  const Json* find_member(const Json& object, std::string_view key);
  /// Null unless `reference` is a plain JSON pointer to a value in the document.
  const Json* find_reference(std::string_view reference);
  /// Returns true the first time that it is called with `subschema`.
  bool mark_validated(const Json& subschema) { return validated_.insert(&subschema).second; }

 private:
  const Json* find_child(const Json& parent, std::string_view token);

  const Json& root_;
  std::unordered_map<const Json*, std::unordered_map<std::string_view, const Json*>> members_;
  std::unordered_set<const Json*> validated_;
};

/// Whether `reference` is a URI fragment without percent-encoding.
bool is_plain_pointer(std::string_view reference);

}  // namespace treadle::grammar
