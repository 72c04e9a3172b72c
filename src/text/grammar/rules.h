#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/char_set.h"
#include "treadle/types.h"

namespace treadle::grammar {

/// A terminal or a rule.
enum class Symbol : int32_t {};
using Sequence = std::vector<Symbol>;
using Alternatives = std::vector<Sequence>;

Sequence operator+(Sequence head, const Sequence& tail);

/// The processor time that the calling thread has used.
double thread_seconds();

inline constexpr const char* kTooLargeMessage =
    "the constraint is too large to compile: use fewer alternatives or smaller repeat counts";

/// Throws InvalidArgument for a constraint that would take too long to compile.
[[noreturn]] void fail_too_large();

/// A context-free grammar under construction. Throws InvalidArgument as soon as it grows too large.
///
/// xgrammar works out, for each place in each rule, which tokens can come next. Those that run past
/// the rule's end are left to be tried at every step. So rules should end with what follows them
/// wherever a token is likely to cross, and be shared wherever it is not.
class Rules {
 public:
  Symbol text(std::string_view text);
  Symbol chars(const CharSet& set);
  /// Any one of these, by id.
  Symbol tokens(std::span<const TokenId> tokens);

  /// With no alternatives, it matches nothing.
  Symbol rule(Alternatives alternatives);
  Symbol optional(Sequence sequence) { return rule({{}, std::move(sequence)}); }
  /// The same text as one symbol at most, which is cheap to use twice.
  Sequence shorten(Sequence sequence);
  /// A rule that may refer to itself.
  Symbol recursive(const std::function<Alternatives(Symbol self)>& define);
  /// Likewise, but defined only the first time that it is asked for by this name.
  Symbol named(const std::string& name, const std::function<Alternatives(Symbol self)>& define);
  /// For rules that refer to each other: each is declared, and defined later.
  Symbol declare() { return add({}); }
  void define(Symbol rule, Alternatives alternatives);
  /// Says how the text after a rule always begins, so that fewer tokens are tried at every step.
  void look_ahead(Symbol rule, Symbol follows);

  /// Counts work against the limit on size.
  void spend(size_t amount);
  /// For work that adds nothing to the size: throws once building has taken too long, or the
  /// calling thread's WorkBudget is cancelled.
  void check_time() const;

  /// Makes `print` throw InvalidArgument, with `error_prefix`, if `symbol` matches nothing.
  void require_match(Symbol symbol, std::string error_prefix);
  /// The grammar in xgrammar's notation, without the parts that match nothing.
  std::string print(Symbol root) const;

 private:
  struct Entry {
    std::string terminal;  ///< Empty for a rule.
    bool wide = false;
    Alternatives alternatives;
    Sequence follows;
  };

  Symbol add(Entry entry);
  Symbol terminal(const std::string& notation, bool wide = false);
  std::vector<bool> find_matching(bool only_empty) const;
  void check_openings() const;

  std::vector<Entry> entries_;
  std::map<std::string, Symbol> terminals_;
  std::map<std::string, Symbol> names_;
  std::map<Alternatives, Symbol> rules_;
  std::vector<std::pair<Symbol, std::string>> required_matches_;
  size_t spent_ = 0;
  double began_ = thread_seconds();
};

}  // namespace treadle::grammar
