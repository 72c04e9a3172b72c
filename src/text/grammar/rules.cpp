#include "text/grammar/rules.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ctime>
#include <utility>

#include "base/error.h"
#include "base/integers.h"
#include "text/grammar/checkpoint.h"

namespace treadle::grammar {
namespace {

constexpr size_t kMostSpent = 200'000;
constexpr size_t kMostOpenRules = 1024;
constexpr double kMostSeconds = 2;
/// Each use of a wide set costs a walk over most of the vocabulary.
constexpr int kMostWideSets = 512;

std::string escape(char32_t code) { return fmt::format("\\U{:08x}", uint32_t{code}); }

}  // namespace

Sequence operator+(Sequence head, const Sequence& tail) {
  head.insert(head.end(), tail.begin(), tail.end());
  return head;
}

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

void fail_too_large() { throw InvalidArgument(kTooLargeMessage); }

void Rules::spend(size_t amount) {
  run_checkpoint();
  spent_ += amount;
  if (spent_ > kMostSpent) fail_too_large();
}

void Rules::check_time() const {
  run_checkpoint();
  if (thread_seconds() - began_ > kMostSeconds) fail_too_large();
}

Symbol Rules::add(Entry entry) {
  spend(1);
  entries_.push_back(std::move(entry));
  return static_cast<Symbol>(entries_.size() - 1);
}

Symbol Rules::terminal(const std::string& notation, bool wide) {
  const auto [place, is_new] = terminals_.try_emplace(notation);
  if (is_new) place->second = add({.terminal = notation, .wide = wide});
  return place->second;
}

Symbol Rules::text(std::string_view text) {
  spend(text.size());
  std::string notation = "\"";
  for (const char byte : text) {
    const bool plain = static_cast<uint8_t>(byte) >= ' ' && byte != '"' && byte != '\\';
    notation += plain ? std::string(1, byte) : escape(byte);
  }
  return terminal(notation + '"');
}

Symbol Rules::chars(const CharSet& set) {
  if (set.empty()) return rule({});
  spend(set.ranges().size());
  std::string notation = "[";
  for (const auto [first, last] : set.ranges()) notation += escape(first) + '-' + escape(last);
  return terminal(notation + ']', set.is_wide());
}

Symbol Rules::tokens(std::span<const TokenId> tokens) {
  return tokens.empty() ? rule({}) : terminal(fmt::format("Token({})", fmt::join(tokens, ", ")));
}

Symbol Rules::rule(Alternatives alternatives) {
  const auto [place, is_new] = rules_.try_emplace(alternatives);
  if (is_new) define(place->second = declare(), std::move(alternatives));
  return place->second;
}

Sequence Rules::shorten(Sequence sequence) {
  if (sequence.size() <= 1) return sequence;
  return {rule({std::move(sequence)})};
}

Symbol Rules::recursive(const std::function<Alternatives(Symbol self)>& define) {
  const Symbol self = declare();
  this->define(self, define(self));
  return self;
}

Symbol Rules::named(const std::string& name,
                    const std::function<Alternatives(Symbol self)>& define) {
  if (const auto known = names_.find(name); known != names_.end()) return known->second;
  return recursive([&](Symbol self) { return define(names_[name] = self); });
}

void Rules::define(Symbol rule, Alternatives alternatives) {
  for (const Sequence& sequence : alternatives) spend(sequence.size());
  entries_[index_of(rule)].alternatives = std::move(alternatives);
}

void Rules::look_ahead(Symbol rule, Symbol follows) {
  entries_[index_of(rule)].follows = {follows};
}

/// Which symbols match some text, or the empty text.
std::vector<bool> Rules::find_matching(bool only_empty) const {
  struct Pending {
    size_t rule;
    size_t symbols;  ///< Of one of its alternatives, not yet known to match.
  };
  std::vector<Pending> pending;
  std::vector<std::vector<size_t>> uses(entries_.size());
  std::vector<size_t> found;
  for (size_t i = 0; i < entries_.size(); ++i) {
    const std::string& terminal = entries_[i].terminal;
    if (only_empty ? terminal == R"("")" : !terminal.empty()) found.push_back(i);
    for (const Sequence& sequence : entries_[i].alternatives) {
      if (sequence.empty()) found.push_back(i);
      for (const Symbol symbol : sequence) uses[index_of(symbol)].push_back(pending.size());
      pending.push_back({i, sequence.size()});
    }
  }
  std::vector<bool> matching(entries_.size());
  while (!found.empty()) {
    const size_t symbol = found.back();
    found.pop_back();
    if (matching[symbol]) continue;
    matching[symbol] = true;
    for (const size_t use : uses[symbol]) {
      if (--pending[use].symbols == 0) found.push_back(pending[use].rule);
    }
  }
  return matching;
}

/// xgrammar's time grows with the cube of the number of rules that can begin at one place.
void Rules::check_openings() const {
  const std::vector<bool> can_be_empty = find_matching(true);
  // For each rule, the distinct rules that can begin it.
  std::vector<std::vector<size_t>> first_rules(entries_.size());
  std::vector<size_t> seen_from(entries_.size(), entries_.size());
  for (size_t rule = 0; rule < entries_.size(); ++rule) {
    for (const Sequence& sequence : entries_[rule].alternatives) {
      for (const Symbol symbol : sequence) {
        const size_t next = index_of(symbol);
        const bool is_rule = entries_[next].terminal.empty();
        if (is_rule && std::exchange(seen_from[next], rule) != rule) {
          first_rules[rule].push_back(next);
        }
        if (!can_be_empty[next]) break;
      }
    }
  }

  std::ranges::fill(seen_from, entries_.size());
  std::vector<size_t> open;
  for (size_t first = 0; first < entries_.size(); ++first) {
    open.assign(1, first);
    for (size_t i = 0; i < open.size(); ++i) {
      for (const size_t next : first_rules[open[i]]) {
        if (std::exchange(seen_from[next], first) != first) open.push_back(next);
      }
      if (open.size() > kMostOpenRules) fail_too_large();
    }
    if (first % 64 == 0) check_time();
  }
}

void Rules::require_match(Symbol symbol, std::string error_prefix) {
  required_matches_.emplace_back(symbol, std::move(error_prefix));
}

std::string Rules::print(Symbol root) const {
  const std::vector<bool> productive = find_matching(false);
  const auto is_productive = [&](Symbol symbol) { return productive[index_of(symbol)]; };
  const auto check_match = [&](Symbol symbol, std::string_view error_prefix) {
    if (is_productive(symbol)) return;
    fail<InvalidArgument>("{}no text satisfies the constraint", error_prefix);
  };
  for (const auto& [symbol, error_prefix] : required_matches_) check_match(symbol, error_prefix);
  check_match(root, "");
  check_openings();

  std::vector<Symbol> reached;
  std::vector<bool> is_reached(entries_.size());
  int wide_sets = 0;
  const auto spell = [&](const Sequence& sequence) {
    std::string text = sequence.empty() ? " \"\"" : "";
    for (const Symbol symbol : sequence) {
      const Entry& entry = entries_[index_of(symbol)];
      if (entry.wide && ++wide_sets > kMostWideSets) fail_too_large();
      text += entry.terminal.empty() ? fmt::format(" r{}", index_of(symbol)) : ' ' + entry.terminal;
      if (entry.terminal.empty() && !is_reached[index_of(symbol)]) reached.push_back(symbol);
      is_reached[index_of(symbol)] = true;
    }
    return text;
  };

  std::string text = "root ::=" + spell({root});
  while (!reached.empty()) {
    const Entry& entry = entries_[index_of(reached.back())];
    text += fmt::format("\nr{} ::=", index_of(reached.back()));
    reached.pop_back();
    const char* separator = "";
    for (const Sequence& sequence : entry.alternatives) {
      if (!std::ranges::all_of(sequence, is_productive)) continue;
      text += std::exchange(separator, " |") + spell(sequence);
    }
    if (!entry.follows.empty()) text += " (=" + spell(entry.follows) + ")";
  }
  return text + '\n';
}

}  // namespace treadle::grammar
