#pragma once

#include <nlohmann/json_fwd.hpp>

#include "text/grammar/rules.h"

namespace treadle::grammar {

/// The JSON numbers in a range, with runs of at most 19 digits.
class NumberRange {
 public:
  /// `bound` is a number.
  void at_least(const nlohmann::ordered_json& bound, bool exclusive);
  void at_most(const nlohmann::ordered_json& bound, bool exclusive);
  bool contains(const nlohmann::ordered_json& number) const;

  Symbol integers(Rules& rules) const;
  /// They may have an exponent only if the range has no bounds.
  Symbol numbers(Rules& rules) const;

  /// A count of the last digit's units.
  using Fixed = __int128;

 private:
  static constexpr Fixed kNoBound = Fixed{1} << 120;

  Fixed least_ = -kNoBound;
  Fixed most_ = kNoBound;
};

}  // namespace treadle::grammar
