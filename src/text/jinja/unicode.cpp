#include "text/jinja/unicode.h"

#include <utf8proc.h>

#include "text/jinja/limits.h"

namespace treadle::jinja {
namespace {

constexpr Character kInvalid{0xfffd, 1};

bool category_between(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(code);
  return category >= first && category <= last;
}

}  // namespace

Character character_at(std::string_view text, size_t offset) {
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data()) + offset;
  if (*bytes < 0x80) return {*bytes, 1};
  utf8proc_int32_t code = 0;
  const utf8proc_ssize_t size = utf8proc_iterate(bytes, text.size() - offset, &code);
  return size > 0 ? Character{static_cast<char32_t>(code), static_cast<size_t>(size)} : kInvalid;
}

Character character_before(std::string_view text, size_t offset) {
  size_t size = 1;
  while (size < 4 && size < offset && (text[offset - size] & 0xc0) == 0x80) ++size;
  const Character character = character_at(text, offset - size);
  return character.size == size ? character : kInvalid;
}

size_t count_characters(std::string_view text) {
  spend_bytes(text.size());
  size_t count = 0;
  for (size_t at = 0; at < text.size(); at += character_at(text, at).size) ++count;
  return count;
}

size_t skip_characters(std::string_view text, size_t offset, size_t count) {
  for (; count > 0 && offset < text.size(); --count) offset += character_at(text, offset).size;
  return offset;
}

std::string to_utf8(char32_t code) {
  utf8proc_uint8_t bytes[4];
  return {bytes, bytes + utf8proc_encode_char(code, bytes)};
}

bool is_space(char32_t code) {
  if (code < 0x80) return (code >= '\t' && code <= '\r') || (code >= 0x1c && code <= ' ');
  return code == 0x85 || category_between(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_letter(char32_t code) {
  return category_between(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
}

bool is_digit(char32_t code) { return utf8proc_category(code) == UTF8PROC_CATEGORY_ND; }
bool is_lower(char32_t code) { return utf8proc_category(code) == UTF8PROC_CATEGORY_LL; }
bool is_upper(char32_t code) { return utf8proc_category(code) == UTF8PROC_CATEGORY_LU; }

bool is_printable(char32_t code) {
  return code == ' ' || category_between(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

char32_t to_lower(char32_t code) { return utf8proc_tolower(code); }
char32_t to_upper(char32_t code) { return utf8proc_toupper(code); }

size_t skip_spaces(std::string_view text, size_t offset) {
  while (offset < text.size()) {
    const Character character = character_at(text, offset);
    if (!is_space(character.code)) break;
    offset += character.size;
  }
  return offset;
}

std::string_view without_trailing_spaces(std::string_view text) {
  while (!text.empty()) {
    const Character character = character_before(text, text.size());
    if (!is_space(character.code)) break;
    text.remove_suffix(character.size);
  }
  return text;
}

}  // namespace treadle::jinja
