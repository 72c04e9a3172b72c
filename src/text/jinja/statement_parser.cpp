#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/jinja/expression_parser.h"
#include "text/jinja/limits.h"
#include "text/jinja/search_loop.h"
#include "text/jinja/syntax.h"

namespace treadle::jinja {
namespace {

using Kind = Statement::Kind;

class StatementParser {
 public:
  explicit StatementParser(std::string_view source) : in_(lex(source)) {}

  Body run() {
    try {
      return body({});
    } catch (const InvalidArgument& limit) {
      fail_syntax(in_.peek().line, limit.what());
    }
  }

 private:
  /// Statements up to the name of one of the tags `ends`, or up to the end if there are none.
  Body body(std::initializer_list<std::string_view> ends) {
    const Nesting nesting(kMaxSyntaxDepth);
    Body statements;
    while (in_.peek().kind != Lexeme::Kind::end) {
      Statement statement{.line = in_.peek().line};
      if (in_.accept("{%")) {
        if (std::ranges::any_of(ends, [&](auto end) { return in_.sees(end); })) return statements;
        tag(statement);
        in_.expect("%}");
      } else if (in_.accept("{{")) {
        statement.expressions.push_back(in_.tuple_of(&ExpressionParser::expression));
        in_.expect("}}");
      } else {
        statement.expressions.push_back(
            in_.node(Expression::Kind::constant, Text(in_.take().text)));
      }
      statements.push_back(std::move(statement));
    }
    if (!std::empty(ends)) in_.fail_expected(fmt::format("'{}'", *std::rbegin(ends)));
    return statements;
  }

  /// Closes the open tag, reads a body, and gives the name of the tag that ended it.
  std::string_view add_body(Statement& statement, std::initializer_list<std::string_view> ends) {
    in_.accept(":");
    in_.expect("%}");
    statement.bodies.push_back(body(ends));
    return in_.take().text;
  }

  /// A body that break and continue cannot leave.
  void add_closed_body(Statement& statement, std::string_view end) {
    const bool outer = std::exchange(in_loop_, false);
    add_body(statement, {end});
    in_loop_ = outer;
  }

  void tag(Statement& statement) {
    if (in_.accept("if")) return branch(statement);
    if (in_.accept("for")) return loop(statement);
    if (in_.accept("set")) return assign(statement);
    if (in_.accept("macro")) return macro(statement);
    if (in_.accept("call")) return call(statement);
    if (in_.accept("with")) return with(statement);
    if (in_.accept("filter")) {
      return capture(statement, in_.filter(in_.node(Expression::Kind::captured, {})), "endfilter");
    }
    if (in_.accept("generation")) {
      statement.kind = Kind::scope;
      return add_closed_body(statement, "endgeneration");
    }
    if (!in_loop_ || (!in_.sees("break") && !in_.sees("continue"))) {
      in_.fail_expected("a tag that is valid here");
    }
    statement.kind = in_.take().text == "break" ? Kind::exit_loop : Kind::next_item;
  }

  void branch(Statement& statement) {
    statement.kind = Kind::branch;
    std::string_view end = "elif";
    while (end == "elif") {
      statement.expressions.push_back(in_.tuple_of(&ExpressionParser::disjunction));
      end = add_body(statement, {"elif", "else", "endif"});
    }
    if (end == "else") add_body(statement, {"endif"});
  }

  void loop(Statement& statement) {
    statement.kind = Kind::loop;
    statement.expressions.push_back(in_.tuple_of(&ExpressionParser::target));
    in_.expect("in");
    statement.expressions.push_back(in_.tuple_of(&ExpressionParser::disjunction));
    if (in_.accept("if")) statement.expressions.push_back(in_.expression());
    const bool outer = std::exchange(in_loop_, true);
    const std::string_view end = add_body(statement, {"else", "endfor"});
    in_loop_ = outer;
    if (end == "else") add_body(statement, {"endfor"});
    statement.is_search = is_search_loop(statement);
  }

  void assign(Statement& statement) {
    statement.kind = Kind::assign;
    statement.expressions.push_back(in_.tuple_of(&ExpressionParser::target));
    if (in_.accept("=")) {
      statement.expressions.push_back(in_.tuple_of(&ExpressionParser::expression));
    } else {
      capture(statement, in_.node(Expression::Kind::captured, {}), "endset");
    }
  }

  void capture(Statement& statement, Expression value, std::string_view end) {
    while (in_.accept("|")) value = in_.filter(std::move(value));
    statement.expressions.push_back(std::move(value));
    add_closed_body(statement, end);
  }

  void macro(Statement& statement) {
    statement.kind = Kind::macro;
    statement.expressions.push_back(in_.node(Expression::Kind::variable, in_.name()));
    statement.expressions.push_back(parameters());
    add_closed_body(statement, "endmacro");
  }

  void call(Statement& statement) {
    statement.kind = Kind::call;
    Expression signature = in_.sees("(") ? parameters() : in_.node(Expression::Kind::tuple, {});
    statement.expressions.push_back(in_.expression());
    if (statement.expressions[0].kind != Expression::Kind::call) in_.fail_expected("a call");
    statement.expressions.push_back(std::move(signature));
    add_closed_body(statement, "endcall");
  }

  /// A tuple of keywords, each with its default as an operand if it has one.
  Expression parameters() {
    in_.expect("(");
    Expression tuple = in_.node(Expression::Kind::tuple, {});
    while (!in_.accept(")")) {
      Expression parameter = in_.node(Expression::Kind::keyword, in_.name());
      if (in_.accept("=")) ExpressionParser::adopt(parameter, in_.expression());
      ExpressionParser::adopt(tuple, std::move(parameter));
      if (!in_.sees(")")) in_.expect(",");
    }
    return tuple;
  }

  void with(Statement& statement) {
    statement.kind = Kind::scope;
    while (!in_.sees("%}")) {
      if (!statement.expressions.empty()) in_.expect(",");
      statement.expressions.push_back(in_.target());
      in_.expect("=");
      statement.expressions.push_back(in_.expression());
    }
    add_body(statement, {"endwith"});
  }

  ExpressionParser in_;
  bool in_loop_ = false;
};

}  // namespace

Body parse(std::string_view source) {
  if (source.size() > kMaxSourceBytes)
    fail("the template is longer than {} bytes", kMaxSourceBytes);
  return StatementParser(source).run();
}

}  // namespace treadle::jinja
