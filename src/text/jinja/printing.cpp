#include "text/jinja/printing.h"

#include <fmt/printf.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"

namespace treadle::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

std::string real_repr(double value) {
  if (std::isnan(value)) return "nan";
  const std::string digits = fmt::format("{}", value);
  return digits.find_first_of(".ei") == kNowhere ? digits + ".0" : digits;
}

/// The escapes that Python and JSON share. Empty for other characters.
std::string common_escape(char32_t code, char quote) {
  if (code == '\\' || code == static_cast<char32_t>(quote)) return {'\\', static_cast<char>(code)};
  return code == '\n' ? "\\n" : code == '\r' ? "\\r" : code == '\t' ? "\\t" : "";
}

void print_quoted(const Text& text, Text& out) {
  const bool use_double = text.view().find('\'') != kNowhere && text.view().find('"') == kNowhere;
  const std::string_view quote = use_double ? "\"" : "'";
  out.append(quote);
  out.append_rewritten(text, [&](uint32_t code) {
    std::string escape = common_escape(code, quote[0]);
    if (!escape.empty() || is_printable(code)) return escape;
    if (code < 0x100) return fmt::format("\\x{:02x}", code);
    return code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
  });
  out.append(quote);
}

void print_repr(const Value& value, Text& out) {
  if (value.is(Type::text)) return print_quoted(value.as_text(), out);
  value.is_defined() ? print(value, out) : out.append("Undefined");
}

void print_list(const List& list, Text& out) {
  const bool is_tuple = list.kind == List::Kind::tuple;
  out.append(is_tuple ? "(" : "[");
  for (const Value& item : list.items) {
    if (&item != list.items.data()) out.append(", ");
    print_repr(item, out);
  }
  out.append(!is_tuple ? "]" : list.items.size() == 1 ? ",)" : ")");
}

void print_dict(const Dict& dict, Text& out) {
  out.append("{");
  for (const Dict::Entry& entry : dict.entries()) {
    if (&entry != dict.entries().data()) out.append(", ");
    print_repr(entry.first, out);
    out.append(": ");
    print_repr(entry.second, out);
  }
  out.append("}");
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, Text& out) : style_(style), out_(out) {}

  void write(const Value& value, size_t depth) {
    if (value.is(Type::text)) return write_string(value.as_text());
    if (value.is(Type::dict)) return write_object(value.as_dict(), depth);
    if (!value.is(Type::list) || value.is_generator()) return out_.append(scalar(value));
    write_each(value.as_list().items, "[]", depth,
               [&](const Value& item) { write(item, depth + 1); });
  }

 private:
  static std::string scalar(const Value& value) {
    if (value.is(Type::none)) return "null";
    if (value.is(Type::boolean)) return value.truthy() ? "true" : "false";
    if (!value.is_number()) value.fail_expected("something that JSON can hold");
    const double real = value.as_real();
    if (std::isfinite(real)) return std::string(to_string(value).as_view());
    return std::isnan(real) ? "NaN" : real > 0 ? "Infinity" : "-Infinity";
  }

  void write_string(const Text& text) {
    out_.append("\"");
    out_.append_rewritten(text, [&](uint32_t code) -> std::string {
      std::string escape = code == '\b' ? "\\b" : code == '\f' ? "\\f" : common_escape(code, '"');
      if (!escape.empty() || (code >= ' ' && (code < 0x7f || !style_.ensure_ascii))) return escape;
      if (code < 0x10000) return fmt::format("\\u{:04x}", code);
      return fmt::format("\\u{:04x}\\u{:04x}", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
    });
    out_.append("\"");
  }

  void write_object(const Dict& dict, size_t depth) {
    std::vector<const Dict::Entry*> entries;
    for (const Dict::Entry& entry : dict.entries()) entries.push_back(&entry);
    if (style_.sort_keys) {
      std::ranges::stable_sort(entries, [](auto a, auto b) { return less(a->first, b->first); });
    }
    write_each(entries, "{}", depth, [&](const Dict::Entry* entry) {
      const auto& [key, value] = *entry;
      key.is(Type::text) ? write_string(key.as_text()) : write_string(Text(scalar(key)));
      out_.append(style_.key_separator);
      write(value, depth + 1);
    });
  }

  void write_each(const auto& items, std::string_view brackets, size_t depth, auto write_item) {
    out_.append(brackets.substr(0, 1));
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) out_.append(style_.item_separator);
      break_line(depth + 1);
      write_item(items[i]);
    }
    if (!items.empty()) break_line(depth);
    out_.append(brackets.substr(1));
  }

  void break_line(size_t depth) {
    if (!style_.indent) return;
    out_.append("\n");
    out_.append_repeated(*style_.indent, depth);
  }

  const JsonStyle& style_;
  Text& out_;
};

/// `spec` runs from the percent sign to the letter.
void print_conversion(std::string_view spec, const Value& value, Text& out) {
  // Short enough that no width is huge.
  constexpr size_t kMaxNumberSpec = 6;
  const auto is_number_spec = [&](std::string_view letters) {
    return spec.size() <= kMaxNumberSpec && letters.find(spec.back()) != kNowhere;
  };
  if (spec == "%s") return print(value, out);
  if (spec == "%r") return print_repr(value, out);
  if (is_number_spec("feg")) return out.append(fmt::sprintf(spec, value.as_real()));
  if (is_number_spec("dix")) return out.append(fmt::sprintf(spec, truncate(value)));
  fail<InvalidArgument>("the format '{}' is not supported", spec);
}

}  // namespace

void print(const Value& value, Text& out) {
  switch (value.type()) {
    case Type::undefined:
      return;
    case Type::none:
      return out.append("None");
    case Type::boolean:
      return out.append(value.truthy() ? "True" : "False");
    case Type::integer:
      return out.append(fmt::to_string(value.as_integer()));
    case Type::real:
      return out.append(real_repr(value.as_real()));
    case Type::text:
      return out.append(value.as_text());
    case Type::list:
      return print_list(value.as_list(), out);
    case Type::dict:
      return print_dict(value.as_dict(), out);
    case Type::object:
      return out.append(fmt::format("<{}>", value.type_name()));
  }
}

Value to_string(const Value& value) {
  if (value.is(Type::text)) return value;
  Text text;
  print(value, text);
  return text;
}

Text to_json(const Value& value, const JsonStyle& style) {
  Text out;
  JsonWriter(style, out).write(value, 0);
  return out;
}

Text format_percent(const Text& format, const Value& values) {
  const bool is_tuple = values.is(Type::list) && values.as_list().kind == List::Kind::tuple;
  std::span<const Value> left = is_tuple ? values.as_list().items : std::span(&values, 1);
  const std::string_view view = format.view();
  Text out;
  size_t copied = 0;
  for (size_t at = 0; (at = view.find('%', copied)) != kNowhere;) {
    out.append(format, copied, at);
    const size_t letter = view.find_first_not_of("0123456789.+- ", at + 1);
    if (letter == kNowhere) fail<InvalidArgument>("the format is cut short");
    copied = letter + 1;
    if (view[letter] == '%') {
      out.append(format, letter, copied);
      continue;
    }
    if (left.empty()) fail<InvalidArgument>("the format has too few values");
    print_conversion(view.substr(at, copied - at), left.front(), out);
    left = left.subspan(1);
  }
  if (!left.empty()) fail<InvalidArgument>("the format has too many values");
  out.append(format, copied, format.size());
  return out;
}

Text format_braces(const Text& format, const Arguments& arguments) {
  const Value positional = List{arguments.positional};
  const std::string_view view = format.view();
  Text out;
  size_t copied = 0;
  for (size_t at = 0, next = 0; (at = view.find_first_of("{}", copied)) != kNowhere;) {
    const bool doubled = at + 1 < view.size() && view[at + 1] == view[at];
    out.append(format, copied, at + doubled);
    if (doubled) {
      copied = at + 2;
      continue;
    }
    const size_t close = view.find('}', at);
    if (close == kNowhere || close == at) fail<InvalidArgument>("the format has a lone brace");
    const std::string_view field = view.substr(at + 1, close - at - 1);
    const Value index = field.empty() ? next++ : parse_integer(field, 10);
    const Value value =
        index.is_defined() ? item_of(positional, index) : arguments.named.get(field);
    if (!value.is_defined()) fail<InvalidArgument>("the format has no value for {{{}}}", field);
    print(value, out);
    copied = close + 1;
  }
  out.append(format, copied, format.size());
  return out;
}

}  // namespace treadle::jinja
