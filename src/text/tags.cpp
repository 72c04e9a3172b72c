#include "text/tags.h"

#include <algorithm>

namespace treadle {
namespace {

constexpr std::string_view kHtmlElements[] = {
    "a",   "b",     "blockquote", "body",  "caption", "code", "div",  "em",    "footer",
    "h1",  "h2",    "h3",         "h4",    "h5",      "h6",   "html", "i",     "iframe",
    "img", "li",    "s",          "span",  "strong",  "sub",  "sup",  "table", "tbody",
    "td",  "tfoot", "th",         "thead", "tr",      "u",    "ul"};

bool is_ascii_letter(char byte) { return (byte | 0x20) >= 'a' && (byte | 0x20) <= 'z'; }

bool is_chat_tag_name(std::string_view name) {
  if (name.starts_with('/')) name.remove_prefix(1);
  return std::ranges::any_of(name, is_ascii_letter) && !std::ranges::contains(kHtmlElements, name);
}

}  // namespace

bool contains_chat_tag(std::string_view text) {
  for (size_t begin = text.find_first_of("<["); begin != text.npos;) {
    const size_t end = text.find_first_of("<[>]", begin + 1);
    if (end == text.npos) break;
    const bool is_closed = text[end] == (text[begin] == '<' ? '>' : ']');
    if (is_closed && is_chat_tag_name(text.substr(begin + 1, end - begin - 1))) return true;
    begin = text.find_first_of("<[", end);
  }
  return false;
}

}  // namespace treadle
