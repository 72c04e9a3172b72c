#pragma once

#include <string_view>
#include <vector>

namespace treadle::grammar {

/// A set of Unicode characters. Surrogates are never members.
class CharSet {
 public:
  struct Range {
    char32_t first = 0;
    char32_t last = 0;
  };

  CharSet() = default;
  explicit CharSet(std::vector<Range> ranges);
  static CharSet between(char32_t first, char32_t last) { return CharSet({Range{first, last}}); }
  static CharSet of(std::u32string_view characters);
  static CharSet all() { return ~CharSet(); }

  CharSet operator|(const CharSet& other) const;
  CharSet operator~() const;
  CharSet operator-(const CharSet& other) const { return ~(~*this | other); }

  bool empty() const { return ranges_.empty(); }
  bool contains(char32_t code) const;
  /// Has most of the lower-case letters, so that a large share of any vocabulary can begin with it.
  bool is_wide() const;
  /// Sorted, and no two touch.
  const std::vector<Range>& ranges() const { return ranges_; }

 private:
  std::vector<Range> ranges_;
};

}  // namespace treadle::grammar
