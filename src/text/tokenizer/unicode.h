#pragma once

#include <bit>
#include <string_view>

#include "text/tokenizer.h"

namespace treadle::tokenizer {

inline std::string_view slice(std::string_view text, TextRange range) {
  return text.substr(range.begin, range.end - range.begin);
}

/// The length of the longest prefix that is valid UTF-8.
size_t valid_length(std::string_view text);

struct Character {
  int32_t code = 0;
  size_t length = 0;  ///< In bytes.
};

/// `text` is valid UTF-8 and not empty.
inline Character first_character(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {lead, 1};
  const size_t length = std::countl_one(lead);
  int32_t code = lead & 0x7f >> length;
  for (size_t i = 1; i < length; ++i) code = code << 6 | (text[i] & 0x3f);
  return {code, length};
}
Character last_character(std::string_view text);

/// Unicode's White_Space property.
bool is_space(int32_t code);
/// What `\w` matches: letters, marks, digits and connectors.
bool is_word(int32_t code);

}  // namespace treadle::tokenizer
