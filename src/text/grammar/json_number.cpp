#include "text/grammar/json_number.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/grammar/pattern.h"

namespace treadle::grammar {
namespace {

using Fixed = NumberRange::Fixed;
using Json = nlohmann::ordered_json;

constexpr int kWholeDigits = 19;
constexpr int kFractionDigits = 15;

constexpr Fixed power_of_ten(int exponent) {
  return exponent == 0 ? 1 : 10 * power_of_ten(exponent - 1);
}

constexpr Fixed kOne = power_of_ten(kFractionDigits);
constexpr Fixed kLargest = Fixed{INT64_MAX} * kOne;

/// The least fixed-point value that is not below `sign` times the number or, if `exclusive`, that
/// is still above it when read as a double.
Fixed lower_bound(const Json& number, int sign, bool exclusive) {
  if (number.is_number_integer() && !exclusive) {
    return sign * kOne *
           (number.is_number_unsigned() ? Fixed{number.get<uint64_t>()} : number.get<int64_t>());
  }
  double value = std::clamp(sign * number.get<double>(), -1e20, 1e20);
  if (exclusive) value = std::nextafter(value, INFINITY);
  char buffer[400];
  const char* end =
      std::to_chars(buffer, std::end(buffer), std::abs(value), std::chars_format::fixed).ptr;
  const std::string_view text(buffer, end);
  const size_t point = std::min(text.find('.'), text.size());
  Fixed magnitude = 0;
  for (size_t i = 0; i <= point + kFractionDigits; ++i) {
    if (i != point) magnitude = magnitude * 10 + (i < text.size() ? text[i] - '0' : 0);
  }
  const bool has_more_digits = text.size() > point + kFractionDigits + 1;
  return value < 0 ? -magnitude : magnitude + (has_more_digits ? 1 : 0);
}

[[noreturn]] void fail_to_spell() {
  fail<InvalidArgument>("minimum and maximum leave no number of at most {} digits and {} decimals",
                        kWholeDigits, kFractionDigits);
}

/// Spells whole numbers with a point before their last `fraction` digits, of which any that are
/// zeros at the end may be left out.
struct Digits {
  /// The last `count` digits of the numbers from `low` to `high`.
  Sequence last(int count, Fixed low, Fixed high) const {
    if (count == 0) return {};
    return {rules.named(fmt::format("digits {} {} {} {}", fraction, count, low, high), [&](Symbol) {
      const Fixed unit = power_of_ten(count - 1);
      const Symbol point = rules.text(count == fraction ? "." : "");
      Alternatives all;
      if (count <= fraction && low == 0) all.emplace_back();
      for (Fixed from = low; from <= high;) {
        // A run of digits after which anything may come, or else one digit.
        const bool is_free = from % unit == 0 && high - from >= unit - 1;
        const Fixed to =
            is_free ? (high + 1) / unit * unit - 1 : std::min(from / unit * unit + unit - 1, high);
        const Symbol digit = rules.chars(CharSet::between('0' + from / unit, '0' + to / unit));
        all.push_back(Sequence{point, digit} + last(count - 1, from % unit, to % unit));
        from = to + 1;
      }
      return all;
    })};
  }

  Symbol between(Fixed low, Fixed high) const {
    Alternatives all;
    for (int count = fraction + 1; count <= fraction + kWholeDigits; ++count) {
      const Fixed shortest = count == fraction + 1 ? 0 : power_of_ten(count - 1);
      const auto add = [&](std::string_view sign, Fixed from, Fixed to) {
        from = std::max(from, shortest);
        to = std::min(to, power_of_ten(count) - 1);
        if (from <= to) all.push_back(Sequence{rules.text(sign)} + last(count, from, to));
      };
      add("", low, high);
      add("-", std::max<Fixed>(-high, 1), -low);
    }
    return rules.rule(std::move(all));
  }

  Rules& rules;
  int fraction;
};

}  // namespace

void NumberRange::at_least(const Json& bound, bool exclusive) {
  least_ = std::max(least_, lower_bound(bound, 1, exclusive));
}

void NumberRange::at_most(const Json& bound, bool exclusive) {
  most_ = std::min(most_, -lower_bound(bound, -1, exclusive));
}

bool NumberRange::contains(const Json& number) const {
  return -lower_bound(number, -1, false) >= least_ && lower_bound(number, 1, false) <= most_;
}

Symbol NumberRange::integers(Rules& rules) const {
  if (least_ > kLargest || most_ < -kLargest) fail_to_spell();
  const Fixed low = std::max(least_, -kLargest);
  const Fixed high = std::min(most_, kLargest);
  return rules.named(fmt::format("integers {} {}", low, high), [&](Symbol) {
    // Both ends are rounded inwards.
    const Fixed first = (low + (low > 0 ? kOne - 1 : 0)) / kOne;
    const Fixed last = (high - (high < 0 ? kOne - 1 : 0)) / kOne;
    return Alternatives{{Digits{rules, 0}.between(first, last)}};
  });
}

Symbol NumberRange::numbers(Rules& rules) const {
  constexpr Fixed kTooLong = power_of_ten(kWholeDigits) * kOne;
  if (least_ == most_ + 1 || least_ >= kTooLong || most_ <= -kTooLong) fail_to_spell();
  return rules.named(fmt::format("numbers {} {}", least_, most_), [&](Symbol) -> Alternatives {
    if (least_ != -kNoBound || most_ != kNoBound) {
      return {{Digits{rules, kFractionDigits}.between(least_, most_)}};
    }
    constexpr std::string_view kAny = R"(-?(0|[1-9]\d{0,18})(\.\d{1,17})?([eE][-+]?\d\d?)?)";
    return {spell(rules, parse_regex(kAny, Match::whole), {})};
  });
}

}  // namespace treadle::grammar
