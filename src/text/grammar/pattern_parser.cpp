// Regular expressions in ECMAScript's syntax, and llama.cpp's GBNF. They share their classes,
// escapes, groups and repeats.

#include <algorithm>
#include <cctype>
#include <optional>
#include <utility>

#include "base/error.h"
#include "text/grammar/pattern.h"
#include "text/tokenizer/unicode.h"

namespace treadle::grammar {
namespace {

using Kind = Pattern::Kind;

constexpr int kMaxDepth = 64;

std::optional<CharSet> shorthand(char letter) {
  CharSet set = CharSet::between('0', '9');
  if (letter == 'w' || letter == 'W') {
    set = set | CharSet({{'a', 'z'}, {'A', 'Z'}, {'_', '_'}});
  } else if (letter == 's' || letter == 'S') {
    set = CharSet::of(U" \t\n\v\f\r\u00a0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff") |
          CharSet::between(0x2000, 0x200a);
  } else if (letter != 'd' && letter != 'D') {
    return std::nullopt;
  }
  return letter < 'a' ? ~set : set;
}

class Parser {
 public:
  Parser(std::string_view text, bool gbnf) : text_(text), gbnf_(gbnf) {}

  Pattern regex(Match match) {
    const Pattern anything = Pattern::repeat(Pattern::of(CharSet::all()));
    Pattern choice{.kind = Kind::choice};
    do {
      const bool begins = eat("^");
      auto& parts = choice.parts.emplace_back(sequence(0)).parts;
      const bool ends = eat("$");
      if (match == Match::anchors && begins != ends) {
        parts.insert(begins ? parts.end() : parts.begin(), anything);
      }
    } while (eat("|"));
    if (!rest().empty()) refuse(peek() == ')' ? "a ) closes no group" : kMisplacedAnchor);
    return choice.parts.size() == 1 ? std::move(choice.parts[0]) : std::move(choice);
  }

  Gbnf gbnf() {
    Gbnf rules;
    for (skip_blanks(); !rest().empty(); skip_blanks()) {
      if (!at_definition()) refuse("expected a rule's name and ::=");
      const std::string rule = name();
      skip_blanks();
      eat("::=");
      if (!rules.emplace(rule, choice(0)).second) refuse("a rule is defined twice");
    }
    return rules;
  }

 private:
  static constexpr const char* kMisplacedAnchor = "^ and $ are supported only at the ends";

  [[noreturn]] void refuse(std::string_view reason) const {
    fail<InvalidArgument>("in the {}, at offset {}: {}", gbnf_ ? "grammar" : "regular expression",
                          at_, reason);
  }

  std::string_view rest() const { return text_.substr(at_); }
  char peek() const { return rest().empty() ? '\0' : text_[at_]; }
  bool eat(std::string_view prefix) {
    const bool found = rest().starts_with(prefix);
    if (found) at_ += prefix.size();
    return found;
  }
  char32_t take() {
    if (rest().empty()) refuse("it ends too soon");
    const auto [code, length] = tokenizer::first_character(rest());
    at_ += length;
    return code;
  }

  void skip_blanks() {
    while (gbnf_ && (peek() == '#' || std::isspace(static_cast<uint8_t>(peek())) != 0)) {
      at_ = peek() == '#' ? std::min(text_.find('\n', at_), text_.size()) : at_ + 1;
    }
  }

  std::string name() {
    const size_t start = at_;
    while (std::isalnum(static_cast<uint8_t>(peek())) != 0 || peek() == '-' || peek() == '_') ++at_;
    return std::string(text_.substr(start, at_ - start));
  }

  bool at_definition() const {
    Parser ahead = *this;
    if (!gbnf_ || ahead.name().empty()) return false;
    ahead.skip_blanks();
    return ahead.eat("::=");
  }

  Pattern choice(int depth) {
    if (depth > kMaxDepth) refuse(fmt::format("groups nest more than {} deep", kMaxDepth));
    Pattern choice{.kind = Kind::choice};
    do {
      choice.parts.push_back(sequence(depth));
    } while (eat("|"));
    return choice.parts.size() == 1 ? std::move(choice.parts[0]) : std::move(choice);
  }

  Pattern sequence(int depth) {
    Pattern sequence;
    for (skip_blanks(); !rest().empty() && !at_definition(); skip_blanks()) {
      if (peek() == '|' || peek() == ')' || (peek() == '$' && !gbnf_)) break;
      Pattern part = atom(depth);
      skip_blanks();
      if (const auto count = quantifier()) {
        part = Pattern::repeat(std::move(part), *count);
        if (!gbnf_) eat("?");  // A lazy repeat matches the same texts.
      }
      sequence.parts.push_back(std::move(part));
    }
    return sequence;
  }

  std::optional<Bounds> quantifier() {
    if (eat("*")) return Bounds{};
    if (eat("+")) return Bounds{.least = 1};
    if (eat("?")) return Bounds{.most = 1};
    if (!eat("{")) return std::nullopt;
    const std::optional<int> least = number();
    const bool is_range = eat(",");
    const std::optional<int> most = is_range ? number() : least;
    const Bounds count{least.value_or(0), most.value_or(kUnbounded)};
    if (!(least || most) || !eat("}")) refuse("expected {n}, {n,} or {n,m}");
    if (count.least > count.most) refuse("a repeat's counts are out of order");
    return count;
  }

  std::optional<int> number() {
    std::optional<int> value;
    for (skip_blanks(); peek() >= '0' && peek() <= '9'; skip_blanks()) {
      value = std::min(value.value_or(0) * 10 + static_cast<int>(take() - '0'), kUnbounded);
    }
    return value;
  }

  Pattern atom(int depth) {
    if (eat("(")) return group(depth);
    if (eat("[")) return Pattern::of(char_class());
    if (eat(".")) return Pattern::of(gbnf_ ? CharSet::all() : ~CharSet::of(U"\n\r\u2028\u2029"));
    if (quantifier()) refuse("there is nothing to repeat");
    if (!gbnf_) {
      if (peek() == '^') refuse(kMisplacedAnchor);
      return Pattern::of(character());
    }
    if (eat("\"")) {
      Pattern literal;
      while (!eat("\"")) literal.parts.push_back(Pattern::of(character()));
      return literal;
    }
    Pattern call{.kind = Kind::call, .name = name()};
    if (call.name.empty()) refuse("expected a string, a class, a group or a rule's name");
    return call;
  }

  Pattern group(int depth) {
    if (!gbnf_ && eat("?") && !eat(":")) {
      eat("P");
      if (!eat("<") || name().empty() || !eat(">")) {
        refuse("look-ahead, look-behind and flags are not supported");
      }
    }
    Pattern inside = choice(depth + 1);
    if (!eat(")")) refuse(peek() == '$' ? kMisplacedAnchor : "a group is not closed");
    return inside;
  }

  CharSet char_class() {
    const bool negated = eat("^");
    std::vector<CharSet::Range> ranges;
    const auto is_one = [](const CharSet& set) {
      return set.ranges().size() == 1 && set.ranges()[0].first == set.ranges()[0].last;
    };
    while (!eat("]")) {
      const CharSet low = character();
      ranges.insert(ranges.end(), low.ranges().begin(), low.ranges().end());
      if (!is_one(low) || rest().starts_with("-]") || !eat("-")) continue;
      const CharSet high = character();
      if (!is_one(high) || high.ranges()[0].last < ranges.back().first) {
        refuse("a range of characters is out of order");
      }
      ranges.back().last = high.ranges()[0].last;
    }
    const CharSet set(std::move(ranges));
    return negated ? ~set : set;
  }

  /// One character, which may be escaped, or a shorthand for a class.
  CharSet character() {
    const bool escaped = eat("\\");
    if (const auto set = escaped ? shorthand(peek()) : std::nullopt) {
      ++at_;
      return *set;
    }
    const char32_t code = escaped ? escape() : take();
    const CharSet set = CharSet::between(code, code);
    if (set.empty()) refuse("an escape names no character");
    return set;
  }

  char32_t escape() {
    constexpr std::u32string_view kLetters = U"nrtfv0";
    constexpr std::u32string_view kControls(U"\n\r\t\f\v\0", 6);
    const char32_t code = take();
    if (const size_t index = kLetters.find(code); index < kLetters.size()) return kControls[index];
    if (code == 'x' || code == 'u' || code == 'U')
      return hex(code == 'x' ? 2 : code == 'u' ? 4 : 8);
    if (code < 0x80 && std::isalnum(static_cast<int>(code)) != 0) {
      refuse(fmt::format("\\{} is not supported", static_cast<char>(code)));
    }
    return code;
  }

  char32_t hex(int digits) {
    char32_t code = 0;
    for (int i = 0; i < digits; ++i) {
      if (std::isxdigit(static_cast<uint8_t>(peek())) == 0) refuse("expected a hexadecimal digit");
      const char32_t digit = take();
      code = code * 16 + (digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
    }
    return code;
  }

  std::string_view text_;
  bool gbnf_;
  size_t at_ = 0;
};

}  // namespace

Pattern Pattern::repeat(Pattern part, Bounds count) {
  Pattern whole{.kind = Kind::repeat, .count = count};
  whole.parts.push_back(std::move(part));
  return whole;
}

Pattern parse_regex(std::string_view text, Match match) { return Parser(text, false).regex(match); }

Gbnf parse_gbnf(std::string_view text) { return Parser(text, true).gbnf(); }

}  // namespace treadle::grammar
