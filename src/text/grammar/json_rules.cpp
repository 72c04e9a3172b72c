// Every text that these rules allow satisfies the schema. They do not allow every such text:
// properties come in the schema's order, and white space is bounded.

#include "text/grammar/json_rules.h"

#include <algorithm>
#include <cctype>
#include <ranges>

#include "base/error.h"
#include "text/grammar/json_string.h"

namespace treadle::grammar {
namespace {

using namespace types;

/// Of the schemas being read at once, references included.
constexpr int kMaxDepth = 256;

std::string lowered(std::string name) {
  for (char& byte : name) byte = static_cast<char>(std::tolower(static_cast<uint8_t>(byte)));
  return name;
}

}  // namespace

Symbol JsonRules::value(const Schema& schema, int types) {
  rules_.check_time();
  const auto [place, is_new] = values_.try_emplace({schema.identity(), types});
  if (!is_new) return place->second;
  place->second = rules_.declare();
  if (++depth_ > kMaxDepth) fail_too_large();
  rules_.define(place->second, alternatives(schema, types));
  --depth_;
  return place->second;
}

Alternatives JsonRules::alternatives(const Schema& schema, int types) {
  Alternatives all;
  if (const auto branches = schema.branches()) {
    for (const Schema& branch : *branches) all.push_back({value(branch, types)});
    return all;
  }
  if (const auto values = schema.values()) {
    for (const Json* value : *values) {
      if ((type_of(*value) & types) != 0) all.push_back(literal(*value));
    }
    return all;
  }
  types &= schema.likely_types();
  if ((types & kNull) != 0) all.push_back({rules_.text("null")});
  if ((types & kBoolean) != 0) all.insert(all.end(), {{text("true")}, {text("false")}});
  if ((types & kNumber) == kInteger) all.push_back({schema.range().integers(rules_)});
  if ((types & kNumber) == kNumber) all.push_back({schema.range().numbers(rules_)});
  if ((types & kString) != 0) all.push_back({string(schema)});
  if ((types & kArray) != 0) all.push_back({text("["), array(schema)});
  if ((types & kObject) != 0) all.push_back({text("{"), object(schema)});
  return all;
}

Sequence JsonRules::literal(const Json& value) {
  if (quote_ && value.is_string()) return {*quote_, text(value.get<std::string_view>()), *quote_};
  if (!quote_ || !value.is_structured()) return {text(value.dump())};
  Sequence all{text(value.is_array() ? "[" : "{")};
  for (const auto& [name, item] : value.items()) {
    if (all.size() > 1) all.push_back(text(","));
    if (value.is_object()) all.insert(all.end(), {key(name), text(":")});
    all.push_back(rules_.rule({literal(item)}));
  }
  return all + Sequence{text(value.is_array() ? "]" : "}")};
}

Symbol JsonRules::string(const Schema& schema) {
  if (!quote_) return json_string(rules_, schema.string_length(), schema.regex());
  const Pattern pattern = string_pattern(schema.string_length(), schema.regex());
  return rules_.rule({Sequence{*quote_} + spell(rules_, pattern, {*quote_})});
}

/// What follows the opening bracket.
Symbol JsonRules::array(const Schema& schema) {
  const auto [least, most] = schema.array_length();
  if (least > most) return rules_.rule({});
  // The first item has no comma, so it is always spelled by itself.
  const int spelled = std::min(std::max(schema.prefix_length(), 1), most);
  const Sequence close = spaced({text("]")});
  Sequence rest = close;
  if (spelled < most) {
    const Symbol item = rules_.rule({Sequence{text(",")} + spaced({value(schema.item(spelled))})});
    const Bounds more{std::max(least - spelled, 0), most == kUnbounded ? most : most - spelled};
    rest = repeat(rules_, item, more) + close;
  }
  for (int index = spelled - 1; index >= 0; --index) {
    const Sequence comma{text(index > 0 ? "," : "")};
    Alternatives all{comma + spaced(Sequence{value(schema.item(index))} + rest)};
    if (index >= least) all.push_back(close);
    rest = {rules_.rule(std::move(all))};
  }
  return rules_.rule({rest});
}

/// What follows the opening brace.
Symbol JsonRules::object(const Schema& schema) {
  std::vector<std::string> names = schema.property_names();
  if (quote_) std::ranges::stable_sort(names, {}, lowered);
  const std::set<std::string> required = schema.required_names();
  const Sequence close = spaced({text("}")});

  // From the last property back: those that may come next, and whether the object may end.
  Alternatives next;
  bool may_end = true;
  const auto next_or_end = [&](const Sequence& comma) {
    Alternatives all{comma + spaced({rules_.rule(next)})};
    if (may_end) all.push_back(close);
    return rules_.rule(std::move(all));
  };
  if (schema.invites_other_properties()) {
    const Symbol name = quote_ ? word_except(rules_, names) : json_string_except(rules_, names);
    const Sequence other = member(name, schema.property({}));
    next = {{rules_.recursive([&](Symbol self) {
      next = {{self}};
      return Alternatives{other + Sequence{next_or_end({text(",")})}};
    })}};
  }
  for (const std::string& name : names | std::views::reverse) {
    const Sequence first =
        member(key(name), schema.property(name)) + Sequence{next_or_end({text(",")})};
    const bool is_required = required.contains(name);
    next = is_required ? Alternatives{first} : Alternatives{first, {rules_.rule(next)}};
    may_end &= !is_required;
  }
  return next_or_end({});
}

Symbol JsonRules::key(const std::string& name) {
  if (!quote_) return text(Json(name).dump());
  const bool bare = !name.empty() && name.find_first_of(":,{}[]\" \n\r\t") == name.npos;
  return bare ? text(name) : rules_.rule({literal(name)});
}

Sequence JsonRules::member(Symbol key, const Schema& schema) {
  const Symbol content = value(schema);
  if (quote_) return {key, text(":"), content};
  return {key, rules_.rule({{text(":"), content}, {text(": "), content}})};
}

/// After nothing, a space, or a line break and an indent.
Sequence JsonRules::spaced(Sequence sequence) {
  if (quote_) return rules_.shorten(std::move(sequence));
  const Symbol line = rules_.named("line", [&](Symbol self) {
    rules_.look_ahead(self, rules_.chars(CharSet::of(U"\"{}[]-0123456789tfn")));
    return Alternatives{spell(rules_, parse_regex(R"(\n( {0,32}|\t{1,8}))", Match::whole), {})};
  });
  sequence = rules_.shorten(std::move(sequence));
  return {rules_.rule({sequence, Sequence{text(" ")} + sequence, Sequence{line} + sequence})};
}

Symbol json_rules(Rules& rules, std::string_view schema, bool objects_only,
                  std::optional<Symbol> quote) {
  const Json document = parse_schema(schema);
  SchemaIndex index(document);
  return JsonRules(rules, quote)
      .value(Schema(index, rules).require(document), objects_only ? kObject : kAll);
}

}  // namespace treadle::grammar
