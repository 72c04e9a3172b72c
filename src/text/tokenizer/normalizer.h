#pragma once

#include <functional>
#include <string>
#include <vector>

#include "text/tokenizer/regex.h"

namespace treadle::tokenizer {

/// Valid UTF-8 and the ranges of it that came from a user, which follow it through every edit.
struct MarkedText {
  std::string text;
  std::vector<TextRange> plain;
};

using Normalizer = std::function<void(MarkedText&)>;

enum class NormalForm { nfc, nfd, nfkc, nfkd };

Normalizer unicode_normalizer(NormalForm form);
Normalizer prepend_normalizer(std::string prefix);
Normalizer replace_normalizer(Regex pattern, std::string content);

}  // namespace treadle::tokenizer
