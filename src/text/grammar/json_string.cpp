#include "text/grammar/json_string.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "text/tokenizer/unicode.h"

namespace treadle::grammar {
namespace {

using Kind = Pattern::Kind;

int capped(int64_t length) { return static_cast<int>(std::min<int64_t>(length, kUnbounded)); }

Bounds length_of(const Pattern& pattern) {
  if (pattern.kind == Kind::chars) return {1, 1};
  Bounds total{pattern.kind == Kind::choice ? kUnbounded : 0, 0};
  for (const Pattern& part : pattern.parts) {
    const auto [least, most] = length_of(part);
    if (pattern.kind == Kind::choice) {
      total = {std::min(total.least, least), std::max(total.most, most)};
    } else if (pattern.kind == Kind::repeat) {
      total = {capped(int64_t{least} * pattern.count.least),
               capped(int64_t{most} * pattern.count.most)};
    } else {
      total = {capped(total.least + least), capped(total.most + most)};
    }
  }
  return total;
}

/// Narrows a sequence to these lengths. It can be done if just one repeat of one character varies.
void limit_length(Pattern& pattern, Bounds length) {
  const Bounds natural = length_of(pattern);
  if (natural.least >= length.least && natural.most <= length.most) return;
  std::vector<Pattern*> varying;
  for (Pattern& part : pattern.parts) {
    if (const auto [least, most] = length_of(part); least < most) varying.push_back(&part);
  }
  if (natural.least > length.most || natural.most < length.least || length.least > length.most) {
    pattern = Pattern::of({});
  } else if (pattern.kind == Kind::sequence && varying.size() == 1 &&
             varying[0]->kind == Kind::repeat && varying[0]->parts[0].kind == Kind::chars) {
    Bounds& count = varying[0]->count;
    const int fixed = natural.least - count.least;
    count.least = std::max(count.least, length.least - fixed);
    if (length.most != kUnbounded) count.most = std::min(count.most, length.most - fixed);
  } else {
    fail<InvalidArgument>(
        "minLength and maxLength cannot be enforced together with this pattern or format");
  }
}

/// The texts in an alphabet that are none of `names`.
Pattern except(Rules& rules, const std::vector<std::string_view>& names, const CharSet& alphabet) {
  rules.spend(256);  // This bounds the depth.
  std::map<char32_t, std::vector<std::string_view>> tails;
  Pattern choice{.kind = Kind::choice};
  if (std::ranges::none_of(names, &std::string_view::empty)) choice.parts.emplace_back();
  for (const std::string_view name : names) {
    if (name.empty()) continue;
    const auto [code, length] = tokenizer::first_character(name);
    if (alphabet.contains(code)) tails[code].push_back(name.substr(length));
  }
  CharSet others = alphabet;
  for (const auto& [code, rest] : tails) {
    const CharSet first = CharSet::between(code, code);
    others = others - first;
    auto& parts = choice.parts.emplace_back().parts;
    parts.push_back(Pattern::of(first));
    parts.push_back(except(rules, rest, alphabet));
  }
  const Pattern anything = Pattern::repeat(Pattern::of(alphabet));
  choice.parts.push_back({.parts = {Pattern::of(others), anything}});
  return choice;
}

}  // namespace

std::optional<std::string> format_regex(std::string_view format) {
  const std::string leap_year =
      R"((\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00))";
  const std::string year = R"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9]))";
  const std::string date = "(" + year +
                           R"(-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30))"
                           R"(|(0[13578]|1[02])-31)|)" +
                           leap_year + "-02-29)";
  const std::string clock = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = clock + R"(:[0-5]\d(\.\d{1,9})?(Z|[-+])" + clock + ")";
  const std::string span = R"(T(\d{1,9}H(\d{1,9}M(\d{1,9}S)?)?|\d{1,9}M(\d{1,9}S)?|\d{1,9}S))";
  const std::string host = R"([a-zA-Z\d]+(-+[a-zA-Z\d]+)*(\.[a-zA-Z\d]+(-+[a-zA-Z\d]+)*)*)";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string group = R"([\da-fA-F]{1,4})";
  const std::string path = R"(([-\w.~!$&'()*+,;=:@/?]|%[\da-fA-F]{2})*)";
  std::string ipv6 = "(" + group + ":){7}" + group;
  for (int before = 0; before < 8; ++before) {
    const auto groups = [&](int least, int most) {
      return most == 0 ? "" : fmt::format("({0}(:{0}){{{1},{2}}})", group, least - 1, most - 1);
    };
    ipv6 += "|" + groups(before, before) + "::" + groups(1, 7 - before) + (before < 7 ? "?" : "");
  }
  const std::map<std::string_view, std::string> formats = {
      {"date", date},
      {"time", time},
      {"date-time", date + "T" + time},
      {"duration", R"(P((\d{1,9}Y(\d{1,9}M(\d{1,9}D)?)?|\d{1,9}M(\d{1,9}D)?|\d{1,9}D)()" + span +
                       ")?|" + span + R"(|\d{1,9}W))"},
      {"email", R"([-\w+%']+(\.[-\w+%']+)*@)" + host},
      {"hostname", host},
      {"ipv4", "(" + octet + R"(\.){3})" + octet},
      {"ipv6", ipv6},
      {"uri",
       R"([a-z][-a-z\d+.]*://)" + host + R"((:\d{1,5})?([/?])" + path + ")?(#" + path + ")?"},
      {"uuid", R"([\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12})"},
  };
  const auto found = formats.find(format);
  return found == formats.end() ? std::nullopt : std::optional(found->second);
}

Pattern string_pattern(Bounds length, const std::optional<std::string>& regex) {
  const std::string source = regex.value_or("[^]*");
  Pattern pattern = parse_regex(source, Match::anchors);
  if (!source.starts_with('^') && length_of(pattern).most < length.least) {
    fail<InvalidArgument>(
        "minLength is longer than any match of the pattern or format, which must be the whole "
        "string");
  }
  limit_length(pattern, length);
  return pattern;
}

Symbol json_string(Rules& rules, Bounds length, const std::optional<std::string>& regex) {
  const auto name =
      fmt::format("string {} {} {}", length.least, length.most, regex.value_or("[^]*"));
  return rules.named(name, [&](Symbol) {
    const Pattern pattern = string_pattern(length, regex);
    return Alternatives{Sequence{rules.text("\"")} + spell_string(rules, pattern)};
  });
}

Symbol json_string_except(Rules& rules, std::span<const std::string> names) {
  if (names.empty()) return json_string(rules);
  const Pattern pattern = except(rules, {names.begin(), names.end()}, CharSet::all());
  return rules.rule({Sequence{rules.text("\"")} + spell_string(rules, pattern)});
}

Symbol word_except(Rules& rules, std::span<const std::string> names) {
  std::vector<std::string_view> excluded(names.begin(), names.end());
  excluded.emplace_back();
  const CharSet alphabet({{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
  return rules.rule({spell(rules, except(rules, excluded, alphabet), {})});
}

}  // namespace treadle::grammar
