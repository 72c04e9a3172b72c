#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace treadle {

/// Typed access to an object in one of a checkpoint's JSON files. Null means absent, a field with
/// no fallback is required, and every error names the file and the field. Cheap to copy.
class JsonObject {
 public:
  template <class T>
  struct Range {
    T low, high;
  };

  /// `origin` names the text in errors.
  static JsonObject parse(std::string_view text, const std::string& origin);
  static JsonObject read(const std::filesystem::path& path);

  bool has(std::string_view key) const { return find(key) != nullptr; }
  std::vector<std::string> keys() const;

  int integer(std::string_view key, Range<int> range, std::optional<int> fallback = {}) const;
  double number(std::string_view key, Range<double> range,
                std::optional<double> fallback = {}) const;
  bool flag(std::string_view key, bool fallback) const;
  std::string text(std::string_view key, std::optional<std::string> fallback = {}) const;
  JsonObject object(std::string_view key) const;

  /// A list, a lone value, or nothing.
  std::vector<int64_t> integers(std::string_view key, Range<int64_t> range) const;
  std::vector<std::string> texts(std::string_view key) const;
  std::vector<JsonObject> objects(std::string_view key) const;

  /// The field's value, or null if it is absent. For structures that have no typed accessor.
  const nlohmann::json* find(std::string_view key) const;

  /// This object, with `outer` supplying the fields that it lacks.
  JsonObject over(const JsonObject& outer) const;

  /// Throws "FILE: KEY: expected EXPECTED, found VALUE".
  [[noreturn]] void refuse(std::string_view key, std::string_view expected) const;

 private:
  JsonObject(std::shared_ptr<const nlohmann::json> value, std::string place);

  /// This object or one of its outer ones; this one if none has the field.
  const JsonObject& holder(std::string_view key) const;
  std::vector<const nlohmann::json*> items(std::string_view key) const;

  std::shared_ptr<const nlohmann::json> value_;
  std::string place_;  ///< Precedes a key in errors.
  std::shared_ptr<const JsonObject> outer_;
};

/// Throws if `start`, the first bytes of a file, shows that Git left a pointer in its place.
void refuse_lfs_pointer(std::string_view start, const std::string& origin);

}  // namespace treadle
