#include "text/jinja/strings.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "text/jinja/limits.h"
#include "text/jinja/printing.h"

namespace treadle::jinja {
namespace {

/// The length of the run of characters that `accepts`, at one side of `text`.
size_t run_length(std::string_view text, Side side, auto accepts) {
  size_t length = 0;
  while (length < text.size()) {
    const Character character = side == Side::left ? character_at(text, length)
                                                   : character_before(text, text.size() - length);
    if (!accepts(character.code)) break;
    length += character.size;
  }
  spend_bytes(length);
  return length;
}

/// The distance from one side of bytes [begin, end) of `text` to the nearest `separator`.
size_t measure_distance(const Text& text, size_t begin, size_t end, const Text& separator,
                        Side side) {
  const size_t offset = side == Side::left ? text.find_first(separator, begin, end)
                                           : text.find_last(separator, begin, end);
  if (offset == kNotFound) return offset;
  return side == Side::left ? offset - begin : end - offset - separator.size();
}

bool is_line_break(char32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 ||
         code == 0x2028 || code == 0x2029;
}

/// A number as Python reads it: white space around it, and a plus sign, are allowed.
template <class T>
bool parse_number(std::string_view text, T& number, auto... base) {
  spend_bytes(text.size());
  text = without_trailing_spaces(text.substr(skip_spaces(text)));
  if (text.starts_with('+')) text.remove_prefix(1);
  const auto [end, error] =
      std::from_chars(text.data(), text.data() + text.size(), number, base...);
  return error == std::errc() && end == text.data() + text.size();
}

}  // namespace

Text strip(const Text& text, Side side, const Value& characters) {
  const auto strips = [&](char32_t code) {
    if (characters.is(Type::none)) return is_space(code);
    spend_bytes(characters.as_text().size());
    return characters.as_view().find(to_utf8(code)) != kNotFound;
  };
  const size_t begin = side == Side::right ? 0 : run_length(text.view(), Side::left, strips);
  const size_t tail =
      side == Side::left ? 0 : run_length(text.view().substr(begin), Side::right, strips);
  return text.slice(begin, text.size() - tail);
}

List split(const Text& text, const Value& separator, Integer limit, Side side) {
  const bool on_spaces = separator.is(Type::none);
  if (!on_spaces && separator.as_text().empty()) fail<InvalidArgument>("the separator is empty");
  size_t begin = 0, end = text.size();
  const auto rest = [&] { return text.view().substr(begin, end - begin); };
  const auto drop = [&](size_t size) { side == Side::left ? begin += size : end -= size; };

  List parts;
  for (;; --limit) {
    if (on_spaces) drop(run_length(rest(), side, is_space));
    if (limit == 0 || begin == end) break;
    const size_t size = on_spaces
                            ? run_length(rest(), side, [](char32_t c) { return !is_space(c); })
                            : measure_distance(text, begin, end, separator.as_text(), side);
    if (size == kNotFound) break;
    parts.add(side == Side::left ? text.slice(begin, begin + size) : text.slice(end - size, end));
    drop(size + (on_spaces ? 0 : separator.as_text().size()));
  }
  if (!on_spaces || begin < end) parts.add(text.slice(begin, end));
  if (side == Side::right) std::ranges::reverse(parts.items);
  return parts;
}

List split_lines(const Text& text, bool keep_ends) {
  const std::string_view view = text.view();
  List lines;
  for (size_t begin = 0, next = 0; begin < view.size(); begin = next) {
    const size_t end = begin + run_length(view.substr(begin), Side::left,
                                          [](char32_t c) { return !is_line_break(c); });
    next = skip_characters(view, end, view.substr(end, 2) == "\r\n" ? 2 : 1);
    lines.add(text.slice(begin, keep_ends ? next : end));
  }
  return lines;
}

Text replace(const Text& text, const Text& from, const Text& to, Integer limit) {
  Text out;
  size_t copied = 0;
  for (size_t at = 0; limit != 0 && (at = text.find_first(from, at)) != kNotFound; --limit) {
    out.append(text, copied, at);
    out.append(to);
    copied = at + from.size();
    if (at == text.size()) break;
    // The empty string is found between every two characters.
    at = from.empty() ? skip_characters(text.view(), at, 1) : copied;
  }
  out.append(text, copied, text.size());
  return out;
}

Text join(std::span<const Value> items, const Text& separator) {
  Text out;
  for (const Value& item : items) {
    if (&item != items.data()) out.append(separator);
    print(item, out);
  }
  return out;
}

Text change_case(const Text& text, Case wanted) {
  Text out;
  bool raise = wanted != Case::lower;
  out.append_rewritten(text, [&](char32_t code) -> std::string {
    const char32_t changed = raise ? to_upper(code) : to_lower(code);
    const bool doubles = raise && code == U'ß';
    raise = wanted == Case::upper || (wanted == Case::title && !is_lower(code) && !is_upper(code));
    if (doubles) return wanted == Case::upper ? "SS" : "Ss";
    return changed == code ? "" : to_utf8(changed);
  });
  return out;
}

bool has_case(std::string_view text, Case wanted) {
  const auto has = [&](auto is_case) {
    return run_length(text, Side::left, [&](char32_t c) { return !is_case(c); }) < text.size();
  };
  return has(is_lower) == (wanted == Case::lower) && has(is_upper) == (wanted == Case::upper);
}

Value parse_integer(std::string_view text, int base) {
  if (int64_t number = 0; parse_number(text, number, base)) return Integer{number};
  if (uint64_t number = 0; parse_number(text, number, base)) return Integer{number};
  return {};
}

Value parse_real(std::string_view text) {
  double number = 0;
  return parse_number(text, number) ? number : Value();
}

Integer truncate(const Value& number) {
  if (number.is_integral()) return number.as_integer();
  if (!(std::abs(number.as_real()) < 0x1p100)) fail<InvalidArgument>("an integer is too large");
  return static_cast<Integer>(number.as_real());
}

}  // namespace treadle::jinja
