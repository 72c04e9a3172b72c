// Patterns become rules that each end with what follows them, so that no token has to leave a rule.

#include "text/grammar/pattern.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"

namespace treadle::grammar {
namespace {

using Kind = Pattern::Kind;

constexpr size_t kLongestSequence = 32;
constexpr int kLargestInPlace = 64;
/// A long run of a wide set is counted, but for so many characters at its end. No token inside the
/// run can be much longer than that.
constexpr int kTail = 16;

/// The four digits of an escape, and the second escape of a surrogate pair.
Symbol code_point(Rules& rules) {
  return rules.named("code point", [&](Symbol) {
    const Pattern digits = parse_regex(R"([0-9a-cefA-CEF][\da-fA-F]{3}|[dD][0-7][\da-fA-F]{2})"
                                       R"(|[dD][89abAB][\da-fA-F]{2}\\u[dD][c-fC-F][\da-fA-F]{2})",
                                       Match::whole);
    return Alternatives{spell(rules, digits, {})};
  });
}

/// Large counts are written in this base, with a rule for each place.
constexpr int kBase = 32;

Symbol block_of(Rules& rules, Symbol unit) { return rules.rule({Sequence(kBase, unit)}); }

Sequence exactly(Rules& rules, Symbol unit, int count) {
  if (count < kBase) return Sequence(count, unit);
  return exactly(rules, block_of(rules, unit), count / kBase) + Sequence(count % kBase, unit);
}

Sequence up_to(Rules& rules, Symbol unit, int count) {
  if (count == 0) return {};
  if (count < kBase) return {rules.optional(Sequence{unit} + up_to(rules, unit, count - 1))};
  const Symbol block = block_of(rules, unit);
  return {rules.rule({up_to(rules, block, count / kBase - 1) + up_to(rules, unit, kBase - 1),
                      exactly(rules, block, count / kBase) + up_to(rules, unit, count % kBase)})};
}

class Speller {
 public:
  Speller(Rules& rules, bool quoted, const Gbnf* gbnf = nullptr)
      : rules_(rules), quoted_(quoted), gbnf_(gbnf) {}

  Sequence spell(const Pattern& pattern, Sequence next) {
    rules_.spend(1);
    if (next.size() > kLongestSequence) next = rules_.shorten(std::move(next));
    if (pattern.kind == Kind::sequence) {
      for (const Pattern& part : pattern.parts | std::views::reverse) {
        next = spell(part, std::move(next));
      }
      return next;
    }
    if (pattern.kind == Kind::repeat) return spell_repeat(pattern, std::move(next));
    if (pattern.kind == Kind::call) return spell_call(pattern.name, std::move(next));
    Alternatives all = alternatives(pattern, std::move(next));
    return all.size() == 1 ? std::move(all[0]) : Sequence{rules_.rule(std::move(all))};
  }

  /// Defines the rules that have been called, and those that they call.
  void define_called() {
    while (!undefined_.empty()) {
      const auto [pattern, symbol] = undefined_.back();
      undefined_.pop_back();
      rules_.define(symbol, alternatives(*pattern, {}));
    }
  }

  const Pattern& definition(const std::string& name) const {
    const auto found = gbnf_->find(name);
    if (found == gbnf_->end()) fail<InvalidArgument>("the grammar has no rule called {}", name);
    return found->second;
  }

 private:
  Alternatives alternatives(const Pattern& pattern, Sequence next) {
    if (pattern.kind == Kind::chars) return character(pattern.chars, std::move(next));
    if (pattern.kind != Kind::choice) return {spell(pattern, std::move(next))};
    next = rules_.shorten(std::move(next));
    Alternatives all;
    for (const Pattern& part : pattern.parts) {
      std::ranges::move(alternatives(part, next), std::back_inserter(all));
    }
    return all;
  }

  Alternatives character(const CharSet& set, Sequence next) {
    if (!quoted_) return {Sequence{rules_.chars(set)} + next};
    constexpr std::u32string_view kEscaped = U"\"\\\b\f\n\r\t";
    constexpr std::u32string_view kLetters = U"\"\\bfnrt";
    std::u32string letters;
    for (size_t i = 0; i < kEscaped.size(); ++i) {
      if (set.contains(kEscaped[i])) letters += kLetters[i];
    }
    const bool is_any = (~set).empty();
    if (is_any) letters += '/';
    if (!letters.empty()) next = rules_.shorten(std::move(next));

    const CharSet plain = set - CharSet::between(0, 0x1f) - CharSet::of(kEscaped);
    Alternatives all{Sequence{rules_.chars(plain)} + next};
    if (!letters.empty()) {
      all.push_back(Sequence{rules_.text("\\"), rules_.chars(CharSet::of(letters))} + next);
    }
    if (is_any) all.push_back(Sequence{rules_.text("\\u"), code_point(rules_)} + next);
    return all;
  }

  Sequence spell_repeat(const Pattern& pattern, Sequence next) {
    const Pattern& part = pattern.parts[0];
    const auto [least, most] = pattern.count;
    const bool is_long = (most == kUnbounded ? least : most) > kTail + 4;
    if (!is_long || part.kind != Kind::chars || !part.chars.is_wide() || next.empty()) {
      return unroll(part, pattern.count, std::move(next));
    }
    // A token that leaves the run is checked in full only if it also ends the rule, as a closing
    // quote does. Otherwise the run must be free to stop wherever it is counted.
    const bool closes = quoted_ && next == Sequence{rules_.text("\"")};
    const int unrolled = closes ? 0 : least;
    const int rest = most == kUnbounded ? most : most - unrolled;
    const bool counts = closes || (rest > kTail && rest != kUnbounded);
    next = counts ? count(part, {least - unrolled, rest}, next)
                  : unroll(part, {0, rest}, std::move(next));
    return unroll(part, {unrolled, unrolled}, std::move(next));
  }

  Sequence unroll(const Pattern& part, Bounds count, Sequence next) {
    if (count.most > count.least) next = rules_.shorten(std::move(next));
    const Sequence stop = next;
    const auto stop_or_one_more = [&](Sequence then) {
      Alternatives all = alternatives(part, std::move(then));
      all.push_back(stop);
      return all;
    };
    const auto loop = [&](Symbol self) { return stop_or_one_more({self}); };
    if (count.most == kUnbounded && part.kind == Kind::chars) {
      // Such loops as the rest of a string come up again and again, and are compiled once.
      const Symbol shape = rules_.rule(loop(rules_.rule({})));
      next = {rules_.named(fmt::format("loop {}", fmt::underlying(shape)), loop)};
    } else if (count.most == kUnbounded) {
      next = {rules_.recursive(loop)};
    }
    for (int i = count.least; count.most != kUnbounded && i < count.most; ++i) {
      rules_.spend(1);
      next = {rules_.rule(stop_or_one_more(next))};
    }
    for (int i = 0; i < count.least; ++i) next = spell(part, std::move(next));
    return next;
  }

  /// Repeats one rule, so that the vocabulary is walked once and not once for each position.
  Sequence count(const Pattern& part, Bounds count, const Sequence& next) {
    const bool bounded = count.most != kUnbounded;
    const int most = bounded ? count.most - kTail : count.least;
    const int least = std::min(count.least, most);
    const Bounds tail_count{count.least - least, bounded ? kTail : kUnbounded};
    const Symbol tail = rules_.rule({unroll(part, tail_count, next)});

    const Symbol shape = rules_.rule(character(part.chars, {}));
    const auto name = fmt::format("count {} {}", fmt::underlying(shape), fmt::underlying(tail));
    const Symbol unit = rules_.named(name, [&](Symbol) {
      const Symbol one = rules_.recursive([&](Symbol) { return character(part.chars, {}); });
      // xgrammar allows a token that stays inside the look-ahead without trying it, provided that
      // the rule is used just once, and neither first nor last.
      rules_.look_ahead(one, tail);
      const Symbol nothing = rules_.rule({{}});
      return Alternatives{{nothing, one, nothing}};
    });
    // Only a run that has used up its count enters the tail, so one place in it is open at a time.
    return {rules_.rule({repeat(rules_, unit, {most, most}) + Sequence{tail},
                         repeat(rules_, unit, {least, most - 1}) + next})};
  }

  /// Short rules are spelled in place, as far as can be afforded: tokens often cross their ends.
  Sequence spell_call(const std::string& name, Sequence next) {
    const Pattern& pattern = definition(name);
    const int limit = std::min(kLargestInPlace, room_in_place_);
    if (const int64_t cost = cost_of(pattern, limit); cost <= limit) {
      const int room = room_in_place_ - static_cast<int>(cost);
      next = spell(pattern, std::move(next));
      room_in_place_ = room;
      return next;
    }
    const auto [place, is_new] = called_.try_emplace(&pattern);
    if (is_new) undefined_.emplace_back(&pattern, place->second = rules_.declare());
    return Sequence{place->second} + next;
  }

  /// Of spelling a pattern with all that it calls; or else some number above the limit.
  int64_t cost_of(const Pattern& pattern, int64_t limit) const {
    if (pattern.kind == Kind::chars) return pattern.chars.is_wide() ? 8 : 1;
    if (limit <= 0) return 1;
    if (pattern.kind == Kind::call) return 1 + cost_of(definition(pattern.name), limit - 1);
    int64_t cost = 1;
    for (const Pattern& part : pattern.parts) {
      if (cost > limit) break;
      cost += cost_of(part, limit - cost);
    }
    const auto [least, most] = pattern.count;
    const int copies = most == kUnbounded ? least + 1 : std::max(most, 1);
    return std::min(cost * copies, limit + 1);
  }

  Rules& rules_;
  bool quoted_;
  const Gbnf* gbnf_;
  int room_in_place_ = 48 * kLargestInPlace;
  std::map<const Pattern*, Symbol> called_;
  std::vector<std::pair<const Pattern*, Symbol>> undefined_;
};

}  // namespace

Sequence spell(Rules& rules, const Pattern& pattern, Sequence next) {
  return Speller(rules, false).spell(pattern, std::move(next));
}

Sequence spell_string(Rules& rules, const Pattern& pattern) {
  return Speller(rules, true).spell(pattern, {rules.text("\"")});
}

Sequence spell(Rules& rules, const Gbnf& gbnf, Sequence next) {
  Speller speller(rules, false, &gbnf);
  next = speller.spell(speller.definition("root"), std::move(next));
  speller.define_called();
  return next;
}

Sequence repeat(Rules& rules, Symbol unit, Bounds count) {
  if (count.least > count.most) return {rules.rule({})};
  const Sequence required = exactly(rules, unit, count.least);
  if (count.most != kUnbounded) return required + up_to(rules, unit, count.most - count.least);
  const auto loop = [&](Symbol self) { return Alternatives{{}, {unit, self}}; };
  return required + Sequence{rules.recursive(loop)};
}

}  // namespace treadle::grammar
