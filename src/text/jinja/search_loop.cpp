#include "text/jinja/search_loop.h"

#include <algorithm>

namespace treadle::jinja {
namespace {

using Kind = Expression::Kind;

bool depends_only_on(const Expression& expression, const Value& variable) {
  if (expression.kind == Kind::variable) return expression.value == variable;
  if (expression.kind == Kind::call || expression.kind == Kind::filter) return false;
  return std::ranges::all_of(expression.operands, [&](const Expression& operand) {
    return depends_only_on(operand, variable);
  });
}

/// Whether `statement` assigns a constant to an attribute of a namespace from outside the loop.
bool sets_flag(const Statement& statement, const Value& loop_variable) {
  if (statement.kind != Statement::Kind::assign) return false;
  const Expression& target = statement.expressions[0];
  if (target.kind != Kind::attribute || statement.expressions[1].kind != Kind::constant)
    return false;
  const Expression& owner = target.operands[0];
  return owner.kind == Kind::variable && owner.value != loop_variable && owner.value != "loop";
}

}  // namespace

bool is_search_loop(const Statement& loop) {
  const Expression& target = loop.expressions[0];
  const bool has_filter = loop.expressions.size() > 2, has_else = loop.bodies.size() > 1;
  if (target.kind != Kind::variable || has_filter || has_else || loop.bodies[0].size() != 1)
    return false;
  const Statement& branch = loop.bodies[0][0];
  return branch.kind == Statement::Kind::branch && branch.bodies.size() == 1 &&
         depends_only_on(branch.expressions[0], target.value) &&
         std::ranges::all_of(branch.bodies[0], [&](const Statement& statement) {
           return sets_flag(statement, target.value);
         });
}

}  // namespace treadle::jinja
