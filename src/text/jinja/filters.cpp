#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/function.h"
#include "text/jinja/limits.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace treadle::jinja {
namespace {

// Strings.

Value string(const Value& self, const Arguments&) { return to_string(self); }

Value trim(const Value& self, const Arguments& in) {
  return strip(to_string(self).as_text(), Side::both, in.bind({{"chars", None{}}})[0]);
}

template <Case wanted>
Value case_filter(const Value& self, const Arguments&) {
  return change_case(to_string(self).as_text(), wanted);
}

/// Unlike str.title, it begins a word only after white space, a hyphen or an opening bracket.
Value title(const Value& self, const Arguments&) {
  Text out;
  bool raise = true;
  out.append_rewritten(to_string(self).as_text(), [&](char32_t code) {
    const char32_t changed = raise ? to_upper(code) : to_lower(code);
    raise = is_space(code) || std::u32string_view(U"-({[<").find(code) != std::string::npos;
    return changed == code ? "" : to_utf8(changed);
  });
  return out;
}

Value replace_filter(const Value& self, const Arguments& in) {
  const auto [from, to, limit] = in.bind({{"old"}, {"new"}, {"count", None{}}});
  return replace(to_string(self).as_text(), to_string(from).as_text(), to_string(to).as_text(),
                 limit.is(Type::none) ? -1 : limit.as_integer());
}

Value escape(const Value& self, const Arguments&) {
  Text out;
  out.append_rewritten(to_string(self).as_text(), [](uint32_t code) -> std::string {
    if (code == '"' || code == '\'') return fmt::format("&#{};", code);
    return code == '&' ? "&amp;" : code == '<' ? "&lt;" : code == '>' ? "&gt;" : "";
  });
  return out;
}

/// A string, or a number of spaces.
Text indentation(const Value& width) {
  return (width.is(Type::text) ? width : apply(Operator::multiply, " ", width)).as_text();
}

Value indent(const Value& self, const Arguments& in) {
  const auto [width, first, blank] = in.bind({{"width", 4}, {"first", false}, {"blank", false}});
  const Text prefix = indentation(width);
  const List lines = split_lines(apply(Operator::add, self, "\n").as_text());
  Text out;
  for (const Value& line : lines.items) {
    const bool is_first = &line == lines.items.data();
    if (!is_first) out.append("\n");
    if (is_first ? first.truthy() : blank.truthy() || line.truthy()) out.append(prefix);
    out.append(line.as_text());
  }
  return out;
}

Value format(const Value& self, const Arguments& in) {
  return format_percent(to_string(self).as_text(), List{in.positional, List::Kind::tuple});
}

Value tojson(const Value& self, const Arguments& in) {
  const auto [ensure_ascii, width, separators, sort_keys] = in.bind(
      {{"ensure_ascii", false}, {"indent", None{}}, {"separators", None{}}, {"sort_keys", false}});
  JsonStyle style{.ensure_ascii = ensure_ascii.truthy(), .sort_keys = sort_keys.truthy()};
  if (!width.is(Type::none)) {
    style.indent = indentation(width);
    style.item_separator = Text(",");
  }
  if (!separators.is(Type::none)) {
    style.item_separator = item_of(separators, 0).as_text();
    style.key_separator = item_of(separators, 1).as_text();
  }
  return to_json(self, style);
}

// Numbers.

/// Undefined if `value` is not a number and does not spell one.
Value to_real(const Value& value) {
  if (!value.is_defined() || value.is_number()) return value.as_real();
  return value.is(Type::text) ? parse_real(value.as_view()) : Value();
}

Value float_filter(const Value& self, const Arguments& in) {
  const Value real = to_real(self);
  return real.is_defined() ? real : in.bind({{"default", 0.0}})[0];
}

Value int_filter(const Value& self, const Arguments& in) {
  const auto [fallback, base] = in.bind({{"default", 0}, {"base", 10}});
  Value number = self.is(Type::text)
                     ? parse_integer(self.as_view(), std::clamp<Integer>(base.as_integer(), 2, 36))
                     : self;
  if (!number.is_number()) number = to_real(self);
  return number.is_defined() && std::isfinite(number.as_real()) ? truncate(number) : fallback;
}

Value abs(const Value& self, const Arguments&) {
  return apply(Operator::multiply, self, self.as_real() < 0 ? -1 : 1);
}

Value round(const Value& self, const Arguments& in) {
  const auto [precision, method] = in.bind({{"precision", 0}, {"method", "common"}});
  const int digits = std::clamp<Integer>(precision.as_integer(), -300, 300);
  const double scale = std::pow(10.0, digits), scaled = self.as_real() * scale;
  if (method == "ceil") return std::ceil(scaled) / scale;
  if (method == "floor") return std::floor(scaled) / scale;
  // Printing rounds the exact binary value, as Python does; scaling first would round twice.
  const Value rounded = digits < 0 ? std::nearbyint(scaled) / scale
                                   : parse_real(fmt::format("{:.{}f}", self.as_real(), digits));
  return self.is_integral() ? truncate(rounded) : rounded;
}

// Lists and dicts.

/// Follows a path such as "function.name". With None, it is the item itself. A `fallback` takes the
/// place of each missing link.
Value follow(Value item, const Value& path, const Value& fallback = {}) {
  spend(1);
  if (path.is(Type::none)) return item;
  const List parts = path.is(Type::text) ? split(path.as_text(), ".") : List{{path}};
  for (const Value& part : parts.items) {
    const Value index = part.is(Type::text) ? parse_integer(part.as_view(), 10) : part;
    item = item_of(item, index.is_defined() ? index : part);
    if (!item.is_defined() && fallback.is_defined()) item = fallback;
  }
  return item;
}

/// What an item is sorted or told apart by.
Value key_of(const Value& item, const Value& path, const Value& case_sensitive) {
  Value key = follow(item, path);
  if (case_sensitive.truthy() || !key.is(Type::text)) return key;
  return change_case(key.as_text(), Case::lower);
}

List sorted(const Value& items, const Value& path, const Value& case_sensitive, bool reverse) {
  std::vector<Dict::Entry> keyed;
  for (const Value& item : Items(items))
    keyed.emplace_back(key_of(item, path, case_sensitive), item);
  std::ranges::stable_sort(keyed, [&](const Dict::Entry& a, const Dict::Entry& b) {
    return reverse ? less(b.first, a.first) : less(a.first, b.first);
  });
  List list;
  for (Dict::Entry& entry : keyed) list.add(std::move(entry.second));
  return list;
}

Value sort(const Value& self, const Arguments& in) {
  const auto [reverse, case_sensitive, path] =
      in.bind({{"reverse", false}, {"case_sensitive", false}, {"attribute", None{}}});
  return sorted(self, path, case_sensitive, reverse.truthy());
}

Value dictsort(const Value& self, const Arguments& in) {
  const auto [case_sensitive, by, reverse] =
      in.bind({{"case_sensitive", false}, {"by", "key"}, {"reverse", false}});
  return sorted(pairs_of(self.as_dict()), by == "value" ? 1 : 0, case_sensitive, reverse.truthy());
}

template <bool largest>
Value extreme(const Value& self, const Arguments& in) {
  const auto [case_sensitive, path] = in.bind({{"case_sensitive", false}, {"attribute", None{}}});
  return item_of(sorted(self, path, case_sensitive, largest), 0);
}

Value unique(const Value& self, const Arguments& in) {
  const auto [case_sensitive, path] = in.bind({{"case_sensitive", false}, {"attribute", None{}}});
  Dict seen;
  List list{.kind = List::Kind::generator};
  for (const Value& item : Items(self)) {
    const Value key = key_of(item, path, case_sensitive);
    if (!seen.find(key)) list.add(item);
    seen.set(key, true);
  }
  return list;
}

Value sum(const Value& self, const Arguments& in) {
  auto [path, total] = in.bind({{"attribute", None{}}, {"start", 0}});
  for (const Value& item : Items(self)) total = apply(Operator::add, total, follow(item, path));
  return total;
}

Value join_filter(const Value& self, const Arguments& in) {
  const auto [separator, path] = in.bind({{"d", ""}, {"attribute", None{}}});
  List parts;
  for (const Value& item : Items(self)) parts.add(follow(item, path));
  return join(parts.items, to_string(separator).as_text());
}

/// Takes the first positional argument off `in`.
Value shift(Arguments& in) {
  if (in.positional.empty()) fail<InvalidArgument>("the filter needs another argument");
  Value first = std::move(in.positional.front());
  in.positional.erase(in.positional.begin());
  return first;
}

Value map(const Value& self, const Arguments& in) {
  const Nesting nesting;
  List list{.kind = List::Kind::generator};
  if (!self.truthy()) return list;
  if (in.positional.empty()) {
    const auto [path, fallback] = in.bind({{"attribute"}, {"default", Value()}});
    for (const Value& item : Items(self)) list.add(follow(item, path, fallback));
    return list;
  }
  Arguments rest = in;
  const Value filter = shift(rest);
  for (const Value& item : Items(self)) list.add(apply_filter(filter.as_view(), item, rest));
  return list;
}

template <bool wanted, bool by_attribute>
Value select(const Value& self, const Arguments& in) {
  List list{.kind = List::Kind::generator};
  if (!self.truthy()) return list;
  Arguments rest = in;
  const Value path = by_attribute ? shift(rest) : None{};
  const Value test = rest.positional.empty() ? Value() : shift(rest);
  for (const Value& item : Items(self)) {
    const Value subject = follow(item, path);
    const bool passes =
        test.is_defined() ? apply_test(test.as_view(), subject, rest) : subject.truthy();
    if (passes == wanted) list.add(item);
  }
  return list;
}

Value list(const Value& self, const Arguments&) { return List{iterate(self).as_list().items}; }
Value length(const Value& self, const Arguments&) { return length_of(self); }

Value first(const Value& self, const Arguments&) {
  const Items items(self);
  return items.size() > 0 ? *items.begin() : Value();
}

Value last(const Value& self, const Arguments&) {
  const Items items(self);
  return items.size() > 0 ? *std::prev(items.end()) : Value();
}

Value reverse(const Value& self, const Arguments& in) {
  return slice_of(self.is(Type::text) ? self : list(self, in), None{}, None{}, -1);
}

Value items(const Value& self, const Arguments&) {
  List pairs = self.is_defined() ? pairs_of(self.as_dict()) : List();
  pairs.kind = List::Kind::generator;
  return pairs;
}

Value default_filter(const Value& self, const Arguments& in) {
  const auto [fallback, if_false] = in.bind({{"default_value", ""}, {"boolean", false}});
  return (if_false.truthy() ? self.truthy() : self.is_defined()) ? self : fallback;
}

const Builtins kFilters = {
    {"abs", abs},
    {"capitalize", case_filter<Case::capitalized>},
    {"count", length},
    {"d", default_filter},
    {"default", default_filter},
    {"dictsort", dictsort},
    {"e", escape},
    {"escape", escape},
    {"first", first},
    {"float", float_filter},
    {"format", format},
    {"indent", indent},
    {"int", int_filter},
    {"items", items},
    {"join", join_filter},
    {"last", last},
    {"length", length},
    {"list", list},
    {"lower", case_filter<Case::lower>},
    {"map", map},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"replace", replace_filter},
    {"reverse", reverse},
    {"round", round},
    {"safe", string},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"sort", sort},
    {"string", string},
    {"sum", sum},
    {"title", title},
    {"tojson", tojson},
    {"trim", trim},
    {"unique", unique},
    {"upper", case_filter<Case::upper>},
};

}  // namespace

Value apply_filter(std::string_view name, const Value& self, const Arguments& arguments) {
  const auto found = kFilters.find(name);
  if (found == kFilters.end()) fail<InvalidArgument>("there is no filter named '{}'", name);
  return found->second(self, arguments);
}

}  // namespace treadle::jinja
