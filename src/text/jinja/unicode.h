#pragma once

#include <string>
#include <string_view>

// Python's view of a string, as code points, over UTF-8.
namespace treadle::jinja {

struct Character {
  char32_t code = 0;
  /// In bytes.
  size_t size = 0;
};

/// A byte that begins no valid character is one U+FFFD.
Character character_at(std::string_view text, size_t offset);
Character character_before(std::string_view text, size_t offset);
size_t count_characters(std::string_view text);
/// The offset that lies `count` characters after `offset`, or the text's size.
size_t skip_characters(std::string_view text, size_t offset, size_t count);
std::string to_utf8(char32_t code);

bool is_space(char32_t code);
bool is_letter(char32_t code);
bool is_digit(char32_t code);
bool is_lower(char32_t code);
bool is_upper(char32_t code);
bool is_printable(char32_t code);
char32_t to_lower(char32_t code);
char32_t to_upper(char32_t code);

/// The first offset from `offset` on that holds no white space.
size_t skip_spaces(std::string_view text, size_t offset = 0);
std::string_view without_trailing_spaces(std::string_view text);

}  // namespace treadle::jinja
