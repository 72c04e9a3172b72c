#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace treadle {

struct JsonParseOptions {
  int max_depth = 64;
  /// Reads an integer that does not fit in 64 bits as a double, instead of rejecting it.
  bool round_big_integers = false;
  /// Values and keys, and those of them that take a heap allocation: strings, arrays and objects.
  /// They bound the memory of the result, which can be 20 times that of the text.
  size_t max_value_count = SIZE_MAX;
  size_t max_allocation_count = SIZE_MAX;
};

/// Parses `text` in linear time; `ordered_json::parse` is quadratic in the keys of an object.
/// Throws InvalidArgument for invalid JSON, a duplicate key, or input beyond a limit. The
/// error message calls the text `subject`, as in "the body".
nlohmann::ordered_json parse_json(std::string_view text, std::string_view subject,
                                  const JsonParseOptions& options = {});

}  // namespace treadle
