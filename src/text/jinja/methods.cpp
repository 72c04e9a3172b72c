#include <algorithm>

#include "base/error.h"
#include "text/jinja/function.h"
#include "text/jinja/limits.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace treadle::jinja {
namespace {

template <Side side>
Value strip_method(const Value& self, const Arguments& in) {
  return strip(self.as_text(), side, in.bind({{"chars", None{}}})[0]);
}

template <Side side>
Value split_method(const Value& self, const Arguments& in) {
  const auto [separator, limit] = in.bind({{"sep", None{}}, {"maxsplit", -1}});
  return split(self.as_text(), separator, limit.as_integer(), side);
}

template <Case wanted>
Value case_method(const Value& self, const Arguments&) {
  return change_case(self.as_text(), wanted);
}

template <Case wanted>
Value has_case_method(const Value& self, const Arguments&) {
  return has_case(self.as_view(), wanted);
}

bool has_affix(const Text& text, const Text& affix, Side side) {
  spend(1);
  return affix.size() <= text.size() &&
         text.matches_at(affix, side == Side::left ? 0 : text.size() - affix.size());
}

template <Side side>
Value has_affix_method(const Value& self, const Arguments& in) {
  const Value affixes = in.only();
  const auto matches = [&](const Value& affix) {
    return has_affix(self.as_text(), affix.as_text(), side);
  };
  return affixes.is(Type::list) ? std::ranges::any_of(affixes.as_list().items, matches)
                                : matches(affixes);
}

template <Side side>
Value remove_affix(const Value& self, const Arguments& in) {
  const Value affix = in.only();
  if (!has_affix(self.as_text(), affix.as_text(), side)) return self;
  const size_t begin = side == Side::left ? affix.as_text().size() : 0;
  return self.as_text().slice(begin, begin + self.as_text().size() - affix.as_text().size());
}

template <Side side>
Value find_substring(const Value& self, const Arguments& in) {
  const auto [part, start] = in.bind({{"sub"}, {"start", 0}});
  const Value tail = slice_of(self, start, None{}, None{});
  const Text& text = tail.as_text();
  const size_t at =
      side == Side::left ? text.find_first(part.as_text()) : text.find_last(part.as_text());
  if (at == kNotFound) return -1;
  return length_of(self) - count_characters(text.view().substr(at));
}

Value index_of_substring(const Value& self, const Arguments& in) {
  Value index = find_substring<Side::left>(self, in);
  if (index == -1) fail<InvalidArgument>("the substring was not found");
  return index;
}

template <bool (*accepts)(char32_t)>
Value all_characters(const Value& self, const Arguments&) {
  const std::string_view text = self.as_view();
  spend_bytes(text.size());
  for (size_t at = 0; at < text.size(); at = skip_characters(text, at, 1)) {
    if (!accepts(character_at(text, at).code)) return false;
  }
  return !text.empty();
}

bool is_letter_or_digit(char32_t code) { return is_letter(code) || is_digit(code); }

Value replace_method(const Value& self, const Arguments& in) {
  const auto [from, to, limit] = in.bind({{"old"}, {"new"}, {"count", -1}});
  return replace(self.as_text(), from.as_text(), to.as_text(), limit.as_integer());
}

Value join_method(const Value& self, const Arguments& in) {
  const Items items(in.only());
  for (const Value& item : items) {
    if (!item.is(Type::text)) item.fail_expected("a string");
  }
  return join(items, self.as_text());
}

Value splitlines(const Value& self, const Arguments& in) {
  return split_lines(self.as_text(), in.bind({{"keepends", false}})[0].truthy());
}

Value count_substring(const Value& self, const Arguments& in) {
  return split(self.as_text(), in.only()).items.size() - 1;
}

Value format(const Value& self, const Arguments& in) { return format_braces(self.as_text(), in); }

Value count_item(const Value& self, const Arguments& in) {
  return Integer{std::ranges::count(self.as_list().items, in.only())};
}

Value index_of_item(const Value& self, const Arguments& in) {
  const std::vector<Value>& items = self.as_list().items;
  const auto found = std::ranges::find(items, in.only());
  if (found == items.end()) fail<InvalidArgument>("the item is not in the list");
  return Integer{found - items.begin()};
}

Value get(const Value& self, const Arguments& in) {
  const auto [key, fallback] = in.bind({{"key"}, {"default", None{}}});
  const Value* value = self.as_dict().find(key);
  return value ? *value : fallback;
}

Value values(const Value& self, const Arguments&) {
  List list;
  for (const Dict::Entry& entry : self.as_dict().entries()) list.add(entry.second);
  return list;
}

Value keys(const Value& self, const Arguments&) { return iterate(self); }
Value items(const Value& self, const Arguments&) { return pairs_of(self.as_dict()); }
Value copy(const Value& self, const Arguments&) { return self; }

const Builtins kTextMethods = {
    {"capitalize", case_method<Case::capitalized>},
    {"count", count_substring},
    {"endswith", has_affix_method<Side::right>},
    {"find", find_substring<Side::left>},
    {"format", format},
    {"index", index_of_substring},
    {"isalnum", all_characters<is_letter_or_digit>},
    {"isalpha", all_characters<is_letter>},
    {"isdigit", all_characters<is_digit>},
    {"islower", has_case_method<Case::lower>},
    {"isspace", all_characters<is_space>},
    {"isupper", has_case_method<Case::upper>},
    {"join", join_method},
    {"lower", case_method<Case::lower>},
    {"lstrip", strip_method<Side::left>},
    {"removeprefix", remove_affix<Side::left>},
    {"removesuffix", remove_affix<Side::right>},
    {"replace", replace_method},
    {"rfind", find_substring<Side::right>},
    {"rsplit", split_method<Side::right>},
    {"rstrip", strip_method<Side::right>},
    {"split", split_method<Side::left>},
    {"splitlines", splitlines},
    {"startswith", has_affix_method<Side::left>},
    {"strip", strip_method<Side::both>},
    {"title", case_method<Case::title>},
    {"upper", case_method<Case::upper>},
};

const Builtins kListMethods = {{"copy", copy}, {"count", count_item}, {"index", index_of_item}};

/// Null marks those that the sandbox forbids, which still hide a key of the same name.
const Builtins kDictMethods = {
    {"copy", copy},     {"get", get},        {"items", items},     {"keys", keys},
    {"values", values}, {"pop", nullptr},    {"popitem", nullptr}, {"setdefault", nullptr},
    {"clear", nullptr}, {"update", nullptr},
};

}  // namespace

std::optional<Value> find_method(const Value& self, const Value& name) {
  const Builtins* methods = self.is(Type::text)   ? &kTextMethods
                            : self.is(Type::list) ? &kListMethods
                            : self.is(Type::dict) ? &kDictMethods
                                                  : nullptr;
  if (!methods) return {};
  const auto found = methods->find(name.as_view());
  if (found == methods->end()) return {};
  return found->second ? make_function(found->second, self) : Value::undefined(name);
}

}  // namespace treadle::jinja
