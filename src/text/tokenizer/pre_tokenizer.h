#pragma once

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "text/tokenizer/regex.h"

namespace treadle::tokenizer {

using WordSink = std::function<void(std::string_view)>;

/// Cuts a piece at the matches of a pattern.
struct Split {
  /// What becomes of a delimiter.
  enum class Behavior { isolated, removed, merged_with_previous, merged_with_next };

  Regex pattern;
  Behavior behavior = Behavior::isolated;
  bool invert = false;  ///< The delimiters are what lies between the matches.
};

/// Writes a piece's spaces as `space`, and may see to it that the piece begins with one.
struct MarkSpaces {
  enum class Prepend { never, first, always };

  std::string space;
  Prepend prepend = Prepend::never;
};

/// Cuts text into the words that merges stay inside. Each stage works on the last one's pieces.
struct PreTokenizer {
  /// `starts_text` is false for text that follows an added token.
  void split(std::string_view text, bool starts_text, const WordSink& sink) const;

  std::vector<std::variant<Split, MarkSpaces>> stages;
};

}  // namespace treadle::tokenizer
