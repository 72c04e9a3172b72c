// A string stands bare in its element, and any other value is JSON. The reader tells them apart by
// the types that the schema allows, so no string may be written that would pass for another type.

#include "text/grammar/xml_rules.h"

#include <ranges>

#include "base/error.h"
#include "text/grammar/json_rules.h"
#include "text/grammar/json_string.h"
#include "text/reply/arguments.h"

namespace treadle::grammar {
namespace {

using namespace types;

constexpr std::string_view kTag = "</parameter>";
constexpr std::string_view kEnd = "\n</parameter>\n";

Pattern without_tags(Pattern pattern) {
  pattern.chars = pattern.chars - CharSet::of(U"<");
  for (Pattern& part : pattern.parts) part = without_tags(std::move(part));
  return pattern;
}

/// Whether the reply parser, given the types `read_as`, reads `text` as `expected`.
bool is_read_as(const std::string& text, int read_as, const Json& expected) {
  return typed_value(text, read_as).starts_with('"') == expected.is_string();
}

class XmlRules {
 public:
  XmlRules(Rules& rules, SchemaIndex& document)
      : rules_(rules), document_(document), json_(rules) {}

  Symbol parameters(const Schema& schema) {
    rules_.check_time();
    Alternatives all;
    if (const auto branches = schema.branches()) {
      for (const Schema& branch : *branches) all.push_back({parameters(branch)});
    } else if (schema.values()) {
      fail<InvalidArgument>("const and enum cannot be enforced on all of this model's arguments");
    } else if ((schema.likely_types() & kObject) != 0) {
      all.push_back(members(schema));
    }
    return rules_.rule(std::move(all));
  }

 private:
  Sequence members(const Schema& schema) {
    const std::vector<std::string> names = schema.property_names();
    const std::set<std::string> required = schema.required_names();
    Sequence rest;
    if (schema.invites_other_properties()) {
      const Sequence other = element(word_except(rules_, names), schema, std::nullopt);
      rest = repeat(rules_, rules_.rule({other}), {});
    }
    for (const std::string& name : names | std::views::reverse) {
      if (name.find('>') != name.npos || trimmed(name) != name) {
        fail<InvalidArgument>("this model cannot write the parameter name {:?}",
                              name.substr(0, 64));
      }
      Alternatives all{element(rules_.text(name), schema, name) + rest};
      if (!required.contains(name)) all.push_back(rest);
      rest = {rules_.rule(std::move(all))};
    }
    return rest;
  }

  Sequence element(Symbol key, const Schema& object, const std::optional<std::string>& name) {
    return {rules_.text("<parameter="), key, rules_.text(">\n"),
            content(object.property(name), parameter_types(document_, name))};
  }

  /// A value and its closing tag. The reader will take it for one of the types `read_as`.
  Symbol content(const Schema& schema, int read_as) {
    rules_.check_time();
    const auto [entry, is_new] = contents_.try_emplace({schema.identity(), read_as});
    if (is_new) entry->second = build_content(schema, read_as);
    return entry->second;
  }

  Symbol build_content(const Schema& schema, int read_as) {
    Alternatives all;
    if (const auto branches = schema.branches()) {
      for (const Schema& branch : *branches) all.push_back({content(branch, read_as)});
    } else if (const auto values = schema.values()) {
      for (const Json* value : *values) {
        const std::string text = value->is_string() ? value->get<std::string>() : value->dump();
        if (text.find(kTag) == text.npos && is_read_as(text, read_as, *value)) {
          all.push_back({rules_.text(text + std::string(kEnd))});
        }
      }
    } else if (schema.likely_types() == kAll) {
      all.push_back({free_text()});
    } else {
      const int types = schema.likely_types();
      if ((types & kString) != 0) all.push_back(string(schema, read_as));
      // The chat template shows earlier calls with Python's words.
      if ((types & kBoolean) != 0) all.insert(all.end(), {{closed("True")}, {closed("False")}});
      if ((types & kNull) != 0) all.push_back({closed("None")});
      all.push_back({json_.value(schema, types & ~kString), rules_.text(kEnd)});
    }
    return rules_.rule(std::move(all));
  }

  Sequence string(const Schema& schema, int read_as) {
    CharSet misleading;
    if ((read_as & kNumber) != 0) misleading = CharSet::of(U"-0123456789");
    if ((read_as & kArray) != 0) misleading = misleading | CharSet::of(U"[");
    if ((read_as & kObject) != 0) misleading = misleading | CharSet::of(U"{");
    const Bounds length = schema.string_length();
    if (schema.regex() || length.least > 0 || length.most != kUnbounded) {
      if (!misleading.empty()) {
        fail<InvalidArgument>(
            "with this model's calls, a string with a pattern, format or length cannot be enforced "
            "where a number, array or object may also stand");
      }
      return spell(rules_, without_tags(string_pattern(length, schema.regex())),
                   {rules_.text(kEnd)});
    }
    if (misleading.empty()) return {free_text()};
    const CharSet first = ~(misleading | CharSet::of(U"< \n\r\t"));
    return {rules_.rule({{rules_.chars(first), free_text()}, {rules_.text(kEnd)}})};
  }

  /// Any text that does not hold the closing tag, and then that tag.
  Symbol free_text() {
    return rules_.named("parameter text", [&](Symbol start) {
      // A rule for each length of the tag's start with which the text ends so far.
      std::vector<Symbol> states{start};
      while (states.size() < kTag.size()) states.push_back(rules_.declare());
      const auto after = [&](size_t matched) {
        const auto next = static_cast<char32_t>(kTag[matched]);
        const CharSet others = ~(CharSet::of(U"<") | CharSet::between(next, next));
        Alternatives all{
            {rules_.chars(others), start}, {rules_.text("<"), states[1]}, {rules_.text(kEnd)}};
        if (matched > 0 && matched + 1 < kTag.size()) {
          all.push_back({rules_.text(kTag.substr(matched, 1)), states[matched + 1]});
        }
        return all;
      };
      for (size_t i = 1; i < states.size(); ++i) rules_.define(states[i], after(i));
      return after(0);
    });
  }

  Symbol closed(std::string_view word) { return rules_.text(fmt::format("{}{}", word, kEnd)); }

  Rules& rules_;
  SchemaIndex& document_;
  JsonRules json_;
  std::map<std::pair<std::string, int>, Symbol> contents_;
};

}  // namespace

Symbol xml_rules(Rules& rules, std::string_view schema) {
  const Json document = parse_schema(schema);
  SchemaIndex index(document);
  return XmlRules(rules, index).parameters(Schema(index, rules).require(document));
}

}  // namespace treadle::grammar
