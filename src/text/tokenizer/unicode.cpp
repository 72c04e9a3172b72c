#include "text/tokenizer/unicode.h"

#include <utf8proc.h>

namespace treadle::tokenizer {

size_t valid_length(std::string_view text) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  utf8proc_ssize_t valid = 0;
  for (int32_t code = 0; valid < std::ssize(text);) {
    const auto length =
        bytes[valid] < 0x80 ? 1 : utf8proc_iterate(bytes + valid, std::ssize(text) - valid, &code);
    if (length < 0) break;
    valid += length;
  }
  return valid;
}

Character last_character(std::string_view text) {
  size_t begin = text.size() - 1;
  while ((text[begin] & 0xc0) == 0x80) --begin;
  return first_character(text.substr(begin));
}

bool is_space(int32_t code) {
  const auto category = utf8proc_category(code);
  return ('\t' <= code && code <= '\r') || code == 0x85 ||
         (UTF8PROC_CATEGORY_ZS <= category && category <= UTF8PROC_CATEGORY_ZP);
}

bool is_word(int32_t code) {
  const auto category = utf8proc_category(code);
  const bool is_joiner = code == 0x200c || code == 0x200d;
  return (UTF8PROC_CATEGORY_LU <= category && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC || is_joiner;
}

}  // namespace treadle::tokenizer
