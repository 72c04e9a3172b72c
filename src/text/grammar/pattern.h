#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/rules.h"

namespace treadle::grammar {

/// Counts and lengths from here up are taken to have no limit: no context is so long.
inline constexpr int kUnbounded = 1 << 24;

struct Bounds {
  int least = 0;
  int most = kUnbounded;
};

/// A regular expression, or the body of a GBNF rule.
struct Pattern {
  enum class Kind { sequence, choice, chars, repeat, call };

  static Pattern of(CharSet chars) { return {.kind = Kind::chars, .chars = std::move(chars)}; }
  static Pattern repeat(Pattern part, Bounds count = {});

  Kind kind = Kind::sequence;
  std::vector<Pattern> parts;  ///< A repeat has one.
  CharSet chars;
  Bounds count;
  std::string name;  ///< Of the rule called.
};

using Gbnf = std::map<std::string, Pattern>;

enum class Match {
  whole,
  /// As in a JSON schema: a pattern that is anchored at one end alone leaves the other free.
  anchors,
};

// These throw InvalidArgument for anything that they cannot express exactly. The text is UTF-8.
Pattern parse_regex(std::string_view text, Match match);
Gbnf parse_gbnf(std::string_view text);

/// The pattern's text, and then `next`.
Sequence spell(Rules& rules, const Pattern& pattern, Sequence next);
/// The pattern's text as the inside of a JSON string, and then the closing quote.
Sequence spell_string(Rules& rules, const Pattern& pattern);
/// The text of the rule called `root`, and then `next`.
Sequence spell(Rules& rules, const Gbnf& gbnf, Sequence next);
/// So many of `unit`, in few rules however many that is.
Sequence repeat(Rules& rules, Symbol unit, Bounds count);

}  // namespace treadle::grammar
