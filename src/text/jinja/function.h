#pragma once

#include <array>
#include <optional>
#include <unordered_map>

#include "text/jinja/value.h"

namespace treadle::jinja {

struct Parameter {
  std::string_view name;
  /// Without one, the argument is required.
  std::optional<Value> fallback;
};

struct Arguments {
  /// One value for each parameter, by Python's rules. Throws InvalidArgument for a missing, unknown
  /// or surplus argument.
  template <size_t N>
  std::array<Value, N> bind(const Parameter (&parameters)[N]) const {
    std::array<Value, N> values;
    bind(parameters, values);
    return values;
  }
  /// The argument of a function that takes exactly one.
  Value only() const { return bind({{"value"}})[0]; }

  std::vector<Value> positional;
  Dict named;

 private:
  void bind(std::span<const Parameter> parameters, std::span<Value> values) const;
};

/// A filter, test or method: `self` is the value on its left.
using Builtin = Value (*)(const Value& self, const Arguments& arguments);
using Builtins = std::unordered_map<std::string_view, Builtin>;

/// A callable value that passes `self` to `builtin`.
Value make_function(Builtin builtin, Value self = {});

/// These throw InvalidArgument for an unknown name.
Value apply_filter(std::string_view name, const Value& self, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& self, const Arguments& arguments);

/// The method of a string, list or dict, bound to it. One that would change its value is undefined,
/// as in Jinja's immutable sandbox.
std::optional<Value> find_method(const Value& self, const Value& name);
/// range, dict, raise_exception and strftime_now. Undefined for any other name.
Value find_global(const Value& name);

}  // namespace treadle::jinja
