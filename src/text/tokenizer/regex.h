#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "text/tokenizer.h"

namespace treadle::tokenizer {

/// A pattern in Oniguruma's syntax, as tokenizer.json has them, run by PCRE2. Syntax that the two
/// read differently is translated or refused. Safe to use from many threads.
class Regex {
 public:
  explicit Regex(std::string_view pattern);
  /// Matches `text` itself.
  static Regex literal(std::string_view text);

  /// The first match at or after `from` that is not empty. `text` is valid UTF-8.
  std::optional<TextRange> find(std::string_view text, size_t from) const;

 private:
  Regex(std::string_view pattern, uint32_t options);

  std::shared_ptr<void> code_;
};

}  // namespace treadle::tokenizer
