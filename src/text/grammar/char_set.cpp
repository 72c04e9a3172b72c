#include "text/grammar/char_set.h"

#include <algorithm>

namespace treadle::grammar {
namespace {

constexpr char32_t kLastCharacter = 0x10ffff;
constexpr CharSet::Range kSurrogates{0xd800, 0xdfff};

}  // namespace

CharSet::CharSet(std::vector<Range> ranges) {
  std::ranges::sort(ranges, {}, &Range::first);
  std::vector<Range> merged;
  for (const Range range : ranges) {
    if (merged.empty() || range.first > merged.back().last + 1) merged.push_back(range);
    merged.back().last = std::max(merged.back().last, range.last);
  }
  for (const auto [first, last] : merged) {
    for (const Range part :
         {Range{first, std::min<char32_t>(last, kSurrogates.first - 1)},
          Range{std::max<char32_t>(first, kSurrogates.last + 1), std::min(last, kLastCharacter)}}) {
      if (part.first <= part.last) ranges_.push_back(part);
    }
  }
}

CharSet CharSet::of(std::u32string_view characters) {
  std::vector<Range> ranges;
  for (const char32_t code : characters) ranges.push_back({code, code});
  return CharSet(std::move(ranges));
}

CharSet CharSet::operator|(const CharSet& other) const {
  std::vector<Range> both = ranges_;
  both.insert(both.end(), other.ranges_.begin(), other.ranges_.end());
  return CharSet(std::move(both));
}

CharSet CharSet::operator~() const {
  std::vector<Range> gaps;
  char32_t next = 0;
  for (const auto [first, last] : ranges_) {
    if (first > next) gaps.push_back({next, first - 1});
    next = last + 1;
  }
  if (next <= kLastCharacter) gaps.push_back({next, kLastCharacter});
  return CharSet(std::move(gaps));
}

bool CharSet::contains(char32_t code) const {
  const auto range = std::ranges::lower_bound(ranges_, code, {}, &Range::last);
  return range != ranges_.end() && range->first <= code;
}

bool CharSet::is_wide() const {
  int letters = 0;
  for (char32_t code = 'a'; code <= 'z'; ++code) letters += contains(code) ? 1 : 0;
  return letters > 13;
}

}  // namespace treadle::grammar
