#pragma once

#include <optional>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace treadle::jinja {

/// A cursor over lexemes that reads expressions, with Jinja's precedence.
class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Lexeme> lexemes) : lexemes_(std::move(lexemes)) {}

  const Lexeme& peek(size_t ahead = 0) const;
  const Lexeme& take();
  /// Whether that lexeme is the symbol or name `text`.
  bool sees(std::string_view text, size_t ahead = 0) const;
  bool accept(std::string_view text);
  void expect(std::string_view text);
  Value name();
  [[noreturn]] void fail_expected(std::string_view expected) const;

  template <class... Operands>
  Expression node(Expression::Kind kind, Value value, Operands... operands) const {
    Expression parent{kind, lexemes_[next_ - 1].line, std::move(value)};
    (adopt(parent, std::move(operands)), ...);
    return parent;
  }
  static void adopt(Expression& parent, Expression operand);

  using Rule = Expression (ExpressionParser::*)();
  /// One `item`, or a tuple of several without brackets.
  Expression tuple_of(Rule item);
  Expression expression();
  /// An expression that stops at `if`.
  Expression disjunction();
  /// What can be assigned to: a name, a namespace's attribute, or targets in brackets.
  Expression target();
  /// `input | name(arguments)`, from after the bar.
  Expression filter(Expression input);

 private:
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression arithmetic(int level);
  Expression signed_operand();
  Expression filters_and_tests(Expression input);
  Expression test(Expression input);
  Expression postfix(Expression object);
  Expression subscript(Expression object);
  Expression primary();
  Expression number();
  Expression collection(Expression::Kind kind, std::string_view closer);
  Expression with_arguments(Expression call);
  std::optional<Operator> accept_operator(int level);

  std::vector<Lexeme> lexemes_;
  size_t next_ = 0;
};

}  // namespace treadle::jinja
