#include "text/jinja/lexer.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>

#include "base/error.h"
#include "text/jinja/unicode.h"

namespace treadle::jinja {
namespace {

using Kind = Lexeme::Kind;
constexpr size_t kNowhere = std::string_view::npos;

/// Every line break becomes \n, and one at the very end is dropped.
std::string normalize_newlines(std::string_view source) {
  std::string result;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") result += source[i] == '\r' ? '\n' : source[i];
  }
  if (result.ends_with('\n')) result.pop_back();
  return result;
}

bool is_decimal(char c) { return c >= '0' && c <= '9'; }
bool is_name_part(unsigned char c) { return std::isalnum(c) || c == '_'; }

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source) {}

  std::vector<Lexeme> run() {
    while (at_ < source_.size()) {
      const size_t tag = find_tag(at_);
      data(tag);
      if (tag == source_.size()) break;
      if (source_[tag + 1] == '#') {
        comment();
      } else if (const auto end = match_tag(tag, "raw")) {
        raw(*end);
      } else {
        code();
      }
    }
    emit(Kind::end, "");
    return std::move(lexemes_);
  }

 private:
  char char_at(size_t offset) const { return offset < source_.size() ? source_[offset] : '\0'; }
  bool has_sign(size_t offset) const { return char_at(offset) == '-' || char_at(offset) == '+'; }
  bool has(size_t offset, std::string_view text) const {
    return source_.substr(offset).starts_with(text);
  }
  size_t after_opener(size_t tag) const { return tag + 2 + has_sign(tag + 2); }

  void emit(Kind kind, std::string_view text) {
    lexemes_.push_back({kind, std::string(text), line_});
  }

  void advance_to(size_t offset) {
    line_ += std::ranges::count(source_.substr(at_, offset - at_), '\n');
    at_ = offset;
  }

  size_t find_tag(size_t from) const {
    for (size_t at = from; (at = source_.find('{', at)) != kNowhere; ++at) {
      if (has(at, "{{") || has(at, "{%") || has(at, "{#")) return at;
    }
    return source_.size();
  }

  /// If `closer` is at `offset`, where what follows it begins.
  std::optional<size_t> match_closer(size_t offset, std::string_view closer) const {
    const bool is_block = closer != "}}";
    if (has(offset, closer)) return offset + 2 + (is_block && char_at(offset + 2) == '\n');
    if (!has_sign(offset) || !has(offset + 1, closer)) return {};
    if (source_[offset] == '-') return skip_spaces(source_, offset + 3);
    return is_block ? std::optional(offset + 3) : std::nullopt;
  }

  /// If the tag at `tag` is {% name %}, where what follows it begins.
  std::optional<size_t> match_tag(size_t tag, std::string_view name) const {
    const size_t word = skip_spaces(source_, after_opener(tag));
    if (!has(tag, "{%") || !has(word, name)) return {};
    return match_closer(skip_spaces(source_, word + name.size()), "%}");
  }

  /// The text up to the tag at `tag`, less the white space that the tag takes.
  void data(size_t tag) {
    std::string_view text = source_.substr(at_, tag - at_);
    if (char_at(tag + 2) == '-') {
      text = without_trailing_spaces(text);
    } else if (tag < source_.size() && !has(tag, "{{") && char_at(tag + 2) != '+') {
      const size_t line = text.rfind('\n') + 1;
      const bool starts_line = line > 0 || at_ == 0 || source_[at_ - 1] == '\n';
      if (starts_line && skip_spaces(text, line) == text.size()) text = text.substr(0, line);
    }
    if (!text.empty()) emit(Kind::data, text);
    advance_to(tag);
  }

  void comment() {
    const size_t begin = after_opener(at_);
    const size_t closer = source_.find("#}", begin);
    if (closer == kNowhere) fail_syntax(line_, "the comment is never closed");
    advance_to(*match_closer(closer - (closer > begin && has_sign(closer - 1)), "#}"));
  }

  void raw(size_t begin) {
    // Alone among the tags, {% raw %} keeps the line break after it.
    advance_to(begin - (has(begin - 3, "%}\n") && source_[begin - 4] != '-'));
    for (size_t tag = find_tag(at_); tag < source_.size(); tag = find_tag(tag + 1)) {
      if (const auto end = match_tag(tag, "endraw")) {
        data(tag);
        advance_to(*end);
        return;
      }
    }
    fail_syntax(line_, "'raw' is never closed");
  }

  void code() {
    const std::string_view closer = has(at_, "{{") ? "}}" : "%}";
    const int first_line = line_;
    emit(Kind::symbol, source_.substr(at_, 2));
    advance_to(after_opener(at_));
    for (int open_braces = 0;;) {
      advance_to(skip_spaces(source_, at_));
      if (at_ == source_.size()) fail_syntax(first_line, "the tag is never closed");
      if (const auto end = match_closer(at_, closer); end && open_braces == 0) {
        emit(Kind::symbol, closer);
        advance_to(*end);
        return;
      }
      const char first = source_[at_];
      open_braces += (first == '{') - (first == '}');
      if (is_decimal(first)) {
        number();
      } else if (is_name_part(first)) {
        name();
      } else if (first == '"' || first == '\'') {
        string();
      } else {
        symbol();
      }
    }
  }

  void name() {
    const size_t begin = at_;
    while (is_name_part(char_at(at_))) ++at_;
    emit(Kind::name, source_.substr(begin, at_ - begin));
  }

  void number() {
    const size_t begin = at_;
    const auto skip = [&](auto accepts) {
      while (accepts(char_at(at_)) || char_at(at_) == '_') ++at_;
    };
    const bool has_base = has(at_, "0x") || has(at_, "0o") || has(at_, "0b");
    has_base ? skip(is_name_part) : skip(is_decimal);
    const size_t integer_end = at_;
    // In a.0.1 the numbers are indices.
    if (source_[begin - 1] != '.') {
      if (char_at(at_) == '.' && is_decimal(char_at(at_ + 1))) {
        ++at_;
        skip(is_decimal);
      }
      const size_t exponent = at_ + 1 + has_sign(at_ + 1);
      if ((has(at_, "e") || has(at_, "E")) && is_decimal(char_at(exponent))) {
        at_ = exponent;
        skip(is_decimal);
      }
    }
    emit(at_ == integer_end ? Kind::integer : Kind::real, source_.substr(begin, at_ - begin));
    std::erase(lexemes_.back().text, '_');
  }

  void string() {
    std::string text;
    size_t at = at_ + 1;
    while (char_at(at) != source_[at_]) {
      if (at + 1 >= source_.size()) fail_syntax(line_, "the string is never closed");
      const char c = source_[at++];
      text += c == '\\' ? escape(at) : std::string(1, c);
    }
    emit(Kind::string, text);
    advance_to(at + 1);
  }

  /// Decodes what follows a backslash as Python does, and moves `at` past it.
  std::string escape(size_t& at) const {
    constexpr std::string_view kLetters = "abfnrtv\\'\"";
    constexpr std::string_view kMeanings = "\a\b\f\n\r\t\v\\'\"";
    const char letter = source_[at++];
    if (letter == '\n') return "";
    if (const size_t i = kLetters.find(letter); i != kNowhere) return {kMeanings[i]};

    const bool octal = letter >= '0' && letter <= '7';
    const size_t width = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : octal ? 3 : 0;
    if (width == 0) return {'\\', letter};
    at -= octal;
    const std::string_view digits = source_.substr(at, width);
    uint32_t code = 0;
    const size_t used =
        std::from_chars(digits.data(), digits.data() + digits.size(), code, octal ? 8 : 16).ptr -
        digits.data();
    if ((!octal && used != width) || code > 0x10ffff) fail_syntax(line_, "bad escape in a string");
    at += used;
    return to_utf8(code);
  }

  void symbol() {
    for (const std::string_view symbol :
         {"//", "**", "==", "!=", "<=", ">=", "+", "-", "*", "/", "%", "~", "<",
          ">",  "=",  "(",  ")",  "[",  "]",  "{", "}", ".", ",", ":", "|"}) {
      if (has(at_, symbol)) {
        emit(Kind::symbol, symbol);
        at_ += symbol.size();
        return;
      }
    }
    fail_syntax(line_, fmt::format("unexpected '{}'", to_utf8(character_at(source_, at_).code)));
  }

  std::string_view source_;
  size_t at_ = 0;
  int line_ = 1;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) { return Lexer(normalize_newlines(source)).run(); }

void fail_syntax(int line, std::string_view message) { fail("line {}: {}", line, message); }

}  // namespace treadle::jinja
