#pragma once

#include "text/jinja/value.h"

// Python's string operations, keeping the origin of every byte. A negative limit is no limit.
namespace treadle::jinja {

enum class Side { left, right, both };
enum class Case { lower, upper, capitalized, title };

/// `characters` is a string, or None for white space.
Text strip(const Text& text, Side side, const Value& characters = None{});
/// `separator` is a string, or None for runs of white space. The limit counts from `side`.
List split(const Text& text, const Value& separator, Integer limit = -1, Side side = Side::left);
List split_lines(const Text& text, bool keep_ends = false);
Text replace(const Text& text, const Text& from, const Text& to, Integer limit = -1);
/// str() of each item.
Text join(std::span<const Value> items, const Text& separator);
Text change_case(const Text& text, Case wanted);
/// str.islower or str.isupper.
bool has_case(std::string_view text, Case wanted);

/// Undefined unless all of `text` is a number.
Value parse_integer(std::string_view text, int base);
Value parse_real(std::string_view text);
/// int(number).
Integer truncate(const Value& number);

}  // namespace treadle::jinja
