#include "text/jinja/expression_parser.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/limits.h"
#include "text/jinja/strings.h"

namespace treadle::jinja {
namespace {

using Kind = Expression::Kind;

struct OperatorSyntax {
  std::string_view text;
  Operator op;
  /// Higher binds tighter. All associate to the left, even **.
  int level;
};

constexpr int kComparisonLevel = 0;
constexpr int kTightestLevel = 4;
constexpr OperatorSyntax kOperators[] = {
    {"==", Operator::equal, 0},        {"!=", Operator::not_equal, 0},
    {"<", Operator::less, 0},          {"<=", Operator::less_equal, 0},
    {">", Operator::greater, 0},       {">=", Operator::greater_equal, 0},
    {"in", Operator::in, 0},           {"+", Operator::add, 1},
    {"-", Operator::subtract, 1},      {"~", Operator::concatenate, 2},
    {"*", Operator::multiply, 3},      {"/", Operator::divide, 3},
    {"//", Operator::floor_divide, 3}, {"%", Operator::modulo, 3},
    {"**", Operator::power, 4},
};

}  // namespace

const Lexeme& ExpressionParser::peek(size_t ahead) const {
  return lexemes_[std::min(next_ + ahead, lexemes_.size() - 1)];
}

const Lexeme& ExpressionParser::take() { return lexemes_[next_++]; }

bool ExpressionParser::sees(std::string_view text, size_t ahead) const {
  const Lexeme& lexeme = peek(ahead);
  return (lexeme.kind == Lexeme::Kind::symbol || lexeme.kind == Lexeme::Kind::name) &&
         lexeme.text == text;
}

bool ExpressionParser::accept(std::string_view text) {
  if (!sees(text)) return false;
  take();
  return true;
}

void ExpressionParser::expect(std::string_view text) {
  if (!accept(text)) fail_expected(fmt::format("'{}'", text));
}

Value ExpressionParser::name() {
  if (peek().kind != Lexeme::Kind::name) fail_expected("a name");
  return Text(take().text);
}

void ExpressionParser::fail_expected(std::string_view expected) const {
  const std::string found =
      peek().kind == Lexeme::Kind::end ? "the end" : fmt::format("'{}'", peek().text);
  fail_syntax(peek().line, fmt::format("expected {}, found {}", expected, found));
}

void ExpressionParser::adopt(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  check_depth(parent.height, kMaxSyntaxDepth);
  parent.operands.push_back(std::move(operand));
}

Expression ExpressionParser::tuple_of(Rule item) {
  Expression first = (this->*item)();
  if (!sees(",")) return first;
  Expression tuple = node(Kind::tuple, {}, std::move(first));
  while (accept(",") && !sees(")") && !sees("}}") && !sees("%}") && !sees("in")) {
    adopt(tuple, (this->*item)());
  }
  return tuple;
}

Expression ExpressionParser::expression() {
  const Nesting nesting(kMaxSyntaxDepth);
  Expression result = disjunction();
  while (accept("if")) {
    Expression condition = disjunction();
    Expression otherwise = accept("else") ? expression() : node(Kind::constant, {});
    result =
        node(Kind::conditional, {}, std::move(condition), std::move(result), std::move(otherwise));
  }
  return result;
}

Expression ExpressionParser::disjunction() {
  Expression left = conjunction();
  while (accept("or")) left = node(Kind::disjunction, {}, std::move(left), conjunction());
  return left;
}

Expression ExpressionParser::conjunction() {
  Expression left = negation();
  while (accept("and")) left = node(Kind::conjunction, {}, std::move(left), negation());
  return left;
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Nesting nesting(kMaxSyntaxDepth);
  return node(Kind::negation, {}, negation());
}

std::optional<Operator> ExpressionParser::accept_operator(int level) {
  if (level == kComparisonLevel && sees("in", 1) && accept("not")) {
    take();
    return Operator::not_in;
  }
  for (const OperatorSyntax& syntax : kOperators) {
    if (syntax.level == level && accept(syntax.text)) return syntax.op;
  }
  return {};
}

Expression ExpressionParser::comparison() {
  Expression first = arithmetic(kComparisonLevel + 1);
  std::optional<Operator> op = accept_operator(kComparisonLevel);
  if (!op) return first;
  Expression chain = node(Kind::comparison, {}, std::move(first));
  for (; op; op = accept_operator(kComparisonLevel)) {
    chain.operators.push_back(*op);
    adopt(chain, arithmetic(kComparisonLevel + 1));
  }
  return chain;
}

Expression ExpressionParser::arithmetic(int level) {
  if (level > kTightestLevel) return filters_and_tests(signed_operand());
  Expression left = arithmetic(level + 1);
  while (const auto op = accept_operator(level)) {
    left = node(Kind::arithmetic, {}, std::move(left), arithmetic(level + 1));
    left.operators = {*op};
  }
  return left;
}

Expression ExpressionParser::signed_operand() {
  if (!sees("-") && !sees("+")) return postfix(primary());
  const Nesting nesting(kMaxSyntaxDepth);
  const Operator op = take().text == "-" ? Operator::subtract : Operator::add;
  Expression result = node(Kind::arithmetic, {}, node(Kind::constant, 0), signed_operand());
  result.operators = {op};
  return result;
}

Expression ExpressionParser::filters_and_tests(Expression input) {
  while (sees("|") || sees("is")) {
    input = take().text == "|" ? filter(std::move(input)) : test(std::move(input));
  }
  return input;
}

Expression ExpressionParser::filter(Expression input) {
  return with_arguments(node(Kind::filter, name(), std::move(input)));
}

Expression ExpressionParser::test(Expression input) {
  const Nesting nesting(kMaxSyntaxDepth);
  const bool negated = accept("not");
  Expression result = node(Kind::test, name(), std::move(input));
  const bool has_bare_argument = peek().kind == Lexeme::Kind::symbol
                                     ? sees("[") || sees("{")
                                     : !sees("else") && !sees("or") && !sees("and");
  if (has_bare_argument) {
    adopt(result, postfix(primary()));
  } else {
    result = with_arguments(std::move(result));
  }
  return negated ? node(Kind::negation, {}, std::move(result)) : std::move(result);
}

Expression ExpressionParser::postfix(Expression object) {
  while (true) {
    if (accept(".")) {
      object = peek().kind == Lexeme::Kind::integer
                   ? node(Kind::item, {}, std::move(object), number())
                   : node(Kind::attribute, name(), std::move(object));
    } else if (accept("[")) {
      object = subscript(std::move(object));
      expect("]");
    } else if (sees("(")) {
      object = with_arguments(node(Kind::call, {}, std::move(object)));
    } else {
      return object;
    }
  }
}

Expression ExpressionParser::subscript(Expression object) {
  const auto bound = [&](bool given) {
    return given && !sees(":") && !sees("]") ? expression() : node(Kind::constant, None{});
  };
  Expression first = sees(":") ? bound(false) : expression();
  if (!accept(":")) return node(Kind::item, {}, std::move(object), std::move(first));
  Expression slice = node(Kind::slice, {}, std::move(object), std::move(first), bound(true));
  adopt(slice, bound(accept(":")));
  return slice;
}

Expression ExpressionParser::primary() {
  const Lexeme::Kind kind = peek().kind;
  if (kind == Lexeme::Kind::integer || kind == Lexeme::Kind::real) return number();
  if (kind == Lexeme::Kind::string) {
    Text text;
    while (peek().kind == Lexeme::Kind::string) text.append(take().text);
    return node(Kind::constant, std::move(text));
  }
  if (accept("true") || accept("True")) return node(Kind::constant, true);
  if (accept("false") || accept("False")) return node(Kind::constant, false);
  if (accept("none") || accept("None")) return node(Kind::constant, None{});
  if (kind == Lexeme::Kind::name) return node(Kind::variable, name());
  if (accept("[")) return collection(Kind::list, "]");
  if (accept("{")) return collection(Kind::dict, "}");
  if (!accept("(")) fail_expected("an expression");
  Expression inner = sees(")") ? node(Kind::tuple, {}) : tuple_of(&ExpressionParser::expression);
  expect(")");
  return inner;
}

Expression ExpressionParser::number() {
  std::string_view digits = peek().text;
  const int base = digits.starts_with("0x")   ? 16
                   : digits.starts_with("0o") ? 8
                   : digits.starts_with("0b") ? 2
                                              : 10;
  if (base != 10) digits.remove_prefix(2);
  Value value =
      peek().kind == Lexeme::Kind::real ? parse_real(digits) : parse_integer(digits, base);
  if (!value.is_defined()) fail_expected("a number that fits in 64 bits");
  take();
  return node(Kind::constant, std::move(value));
}

Expression ExpressionParser::collection(Kind kind, std::string_view closer) {
  Expression result = node(kind, {});
  while (!accept(closer)) {
    adopt(result, expression());
    if (kind == Kind::dict) {
      expect(":");
      adopt(result, expression());
    }
    if (!sees(closer)) expect(",");
  }
  return result;
}

Expression ExpressionParser::with_arguments(Expression call) {
  if (!accept("(")) return call;
  while (!accept(")")) {
    if (sees("=", 1)) {
      Value keyword = name();
      take();
      adopt(call, node(Kind::keyword, std::move(keyword), expression()));
    } else {
      adopt(call, expression());
    }
    if (!sees(")")) expect(",");
  }
  return call;
}

Expression ExpressionParser::target() {
  const Nesting nesting(kMaxSyntaxDepth);
  if (accept("(")) {
    Expression inner = tuple_of(&ExpressionParser::target);
    expect(")");
    return inner;
  }
  Expression variable = node(Kind::variable, name());
  return accept(".") ? node(Kind::attribute, name(), std::move(variable)) : std::move(variable);
}

}  // namespace treadle::jinja
