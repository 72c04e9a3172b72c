#pragma once

#include <optional>

#include "text/jinja/function.h"
#include "text/jinja/value.h"

// Values as text, the way Python writes them.
namespace treadle::jinja {

/// Appends str(value).
void print(const Value& value, Text& out);
Value to_string(const Value& value);

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  /// One level of indentation. Without it, all is on one line.
  std::optional<Text> indent;
  Text item_separator{", "};
  Text key_separator{": "};
};

/// json.dumps.
Text to_json(const Value& value, const JsonStyle& style = {});

/// `format % values`, for %s, %r, %d, %i, %x, %f, %e and %g, with a width and a precision.
Text format_percent(const Text& format, const Value& values);
/// `format.format(...)`, for {}, {0} and {name}.
Text format_braces(const Text& format, const Arguments& arguments);

}  // namespace treadle::jinja
