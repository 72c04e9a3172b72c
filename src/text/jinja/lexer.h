#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace treadle::jinja {

struct Lexeme {
  enum class Kind {
    /// Text outside tags, with white space control already applied.
    data,
    /// {{ }} {% %}, an operator or a bracket.
    symbol,
    name,
    /// The text has its escapes decoded.
    string,
    /// The text has no underscores.
    integer,
    real,
    end,
  };

  Kind kind = Kind::end;
  std::string text;
  int line = 0;
};

/// Splits a template as Jinja does with trim_blocks and lstrip_blocks. The last lexeme is `end`.
std::vector<Lexeme> lex(std::string_view source);

/// Throws Error.
[[noreturn]] void fail_syntax(int line, std::string_view message);

}  // namespace treadle::jinja
