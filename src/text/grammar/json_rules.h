#pragma once

#include <map>
#include <optional>
#include <string_view>

#include "text/grammar/schema.h"

namespace treadle::grammar {

/// Rules for the values that satisfy the parts of one schema. They throw InvalidArgument if it is
/// malformed or cannot be enforced.
class JsonRules {
 public:
  /// With a `quote`, the notation is not JSON's but Gemma 4's: that symbol stands around each
  /// string, nothing is escaped, keys are bare and sorted, and there is no white space.
  explicit JsonRules(Rules& rules, std::optional<Symbol> quote = std::nullopt)
      : rules_(rules), quote_(quote) {}

  /// The values of these types that satisfy the schema.
  Symbol value(const Schema& schema, int types = types::kAll);

 private:
  Alternatives alternatives(const Schema& schema, int types);
  Sequence literal(const Json& value);
  Symbol string(const Schema& schema);
  Symbol array(const Schema& schema);
  Symbol object(const Schema& schema);
  Symbol key(const std::string& name);
  Sequence member(Symbol key, const Schema& schema);
  Sequence spaced(Sequence sequence);
  Symbol text(std::string_view text) { return rules_.text(text); }

  Rules& rules_;
  std::optional<Symbol> quote_;
  std::map<std::pair<std::string, int>, Symbol> values_;
  int depth_ = 0;
};

/// The texts that satisfy a whole schema, or only those that are objects.
Symbol json_rules(Rules& rules, std::string_view schema, bool objects_only,
                  std::optional<Symbol> quote = std::nullopt);

}  // namespace treadle::grammar
