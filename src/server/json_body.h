#pragma once

#include <cstdint>
#include <limits>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/service.h"

namespace treadle {

using Json = nlohmann::ordered_json;

inline constexpr int kMaxJsonDepth = 64;

/// Parses a request's body, an object, in linear time. Throws a Refusal.
Json parse_body(std::string_view body);
/// Whether `parse_body` would take this text.
bool is_json_object(std::string_view text);

/// Throws a Refusal that names the field: "`field` `complaint`".
[[noreturn]] void refuse_field(std::string_view field, std::string_view complaint);

/// `value` as a bool, int, float, std::string or, of any 64 bits, uint64_t. Throws a Refusal that
/// names `field` if it is something else.
template <class T>
T json_as(const Json& value, std::string_view field);

/// The fields of an object in a request. A field that is null is absent. Whatever is wrong with one
/// is thrown as a Refusal that names it.
class Fields {
 public:
  /// `place` is the path from the body to the object, with a dot at its end.
  explicit Fields(const Json& object, std::string place = {})
      : object_(&object), place_(std::move(place)) {}

  const Json& json() const { return *object_; }
  std::string path(std::string_view name) const { return place_ + std::string(name); }
  [[noreturn]] void refuse(std::string_view name, std::string_view complaint) const;
  /// `unsupported` has the names of fields, each with an array of the values that ask for nothing.
  void refuse_unsupported(const Json& unsupported) const;

  // These fields may be absent.
  const Json* find(std::string_view name) const;
  const Json* array(std::string_view name) const;
  const Json* object(std::string_view name) const;
  /// The objects in an array.
  std::vector<Fields> parts(std::string_view name) const;

  template <class T>
  std::optional<T> get(std::string_view name) const {
    const Json* value = find(name);
    return value ? std::optional(json_as<T>(*value, path(name))) : std::nullopt;
  }
  /// Leaves `target` as it is if the field is absent.
  template <class T>
  void read(std::string_view name, T& target) const {
    target = get<T>(name).value_or(target);
  }
  std::optional<int> get_within(std::string_view name, int low,
                                int high = std::numeric_limits<int>::max()) const;

  // These are required.
  const Json& at(std::string_view name) const;
  Fields part(std::string_view name) const;
  std::string text(std::string_view name) const;
  std::string one_of(std::string_view name, std::initializer_list<std::string_view> words) const;

 private:
  const Json* object_;
  std::string place_;
};

}  // namespace treadle
