#include "text/tokenizer/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <cctype>
#include <string>

#include "base/error.h"

namespace treadle::tokenizer {
namespace {

template <auto Free>
struct Deleter {
  void operator()(auto* handle) const { Free(handle); }
};

/// What one thread needs to match.
struct Matcher {
  Matcher() {
    // Backtracking over one long run of spaces or letters is linear, but may pass the default.
    pcre2_set_match_limit(context.get(), UINT32_MAX);
  }
  std::unique_ptr<pcre2_match_data, Deleter<pcre2_match_data_free>> data{
      pcre2_match_data_create(1, nullptr)};
  std::unique_ptr<pcre2_match_context, Deleter<pcre2_match_context_free>> context{
      pcre2_match_context_create(nullptr)};
};

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

/// The length of the escape sequence that begins `rest`, with its braces if it has any.
size_t escape_length(std::string_view rest) {
  const bool braced =
      rest.starts_with("\\p{") || rest.starts_with("\\P{") || rest.starts_with("\\x{");
  return braced && rest.find('}') != rest.npos ? rest.find('}') + 1 : 2;
}

/// Whether PCRE2 would misread what begins `rest`: escapes such as \h and \w, nested and
/// intersected classes, and `{1,3}+`, which in Oniguruma repeats a repeat.
bool differs(std::string_view rest, bool in_class) {
  if (rest.size() > 1 && rest[0] == '\\') {
    return std::isalpha(static_cast<uint8_t>(rest[1])) &&
           std::string_view("sSdDpPrntfxAz").find(rest[1]) == rest.npos;
  }
  return in_class ? rest.starts_with('[') || rest.starts_with("&&")
                  : rest.starts_with("}+") || rest.starts_with("(?m");
}

std::string translate(std::string_view pattern) {
  std::string translated;
  bool in_class = false;
  for (std::string_view rest = pattern; !rest.empty();) {
    if (differs(rest, in_class)) {
      fail("the regular expression {:?} is not supported at byte {}", pattern,
           pattern.size() - rest.size());
    }
    const std::string_view item = rest.substr(0, rest[0] == '\\' ? escape_length(rest) : 1);
    rest.remove_prefix(item.size());
    if (item == "[" || item == "]") in_class = item == "[";
    // PCRE2's \s also matches U+180E, which has not been a space since Unicode 6.3.
    translated += item == "\\s" ? "\\p{White_Space}" : item == "\\S" ? "\\P{White_Space}" : item;
  }
  return translated;
}

}  // namespace

Regex::Regex(std::string_view pattern) : Regex(translate(pattern), PCRE2_UCP | PCRE2_MULTILINE) {}

Regex Regex::literal(std::string_view text) { return {text, PCRE2_LITERAL}; }

Regex::Regex(std::string_view pattern, uint32_t options) {
  int error = 0;
  size_t offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                                   options | PCRE2_UTF, &error, &offset, nullptr);
  if (!code) fail("the regular expression {:?} is invalid: {}", pattern, message_of(error));
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // Where this fails, matching interprets.
}

std::optional<TextRange> Regex::find(std::string_view text, size_t from) const {
  thread_local const Matcher matcher;
  if (from == text.size()) return std::nullopt;
  const int result =
      pcre2_match(static_cast<const pcre2_code*>(code_.get()),
                  reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                  PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, matcher.data.get(), matcher.context.get());
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) fail<InvalidArgument>("the text cannot be split: {}", message_of(result));
  const size_t* bounds = pcre2_get_ovector_pointer(matcher.data.get());
  return TextRange{bounds[0], bounds[1]};
}

}  // namespace treadle::tokenizer
