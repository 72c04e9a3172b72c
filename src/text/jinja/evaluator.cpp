#include "text/jinja/evaluator.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <unordered_map>

#include "base/error.h"
#include "text/jinja/function.h"
#include "text/jinja/limits.h"
#include "text/jinja/objects.h"
#include "text/jinja/printing.h"

namespace treadle::jinja {
namespace {

/// The variables of the template, of one call of a macro, or of one turn of a loop.
struct Scope {
  std::shared_ptr<Scope> parent;
  Dict variables;
  /// Set when one of `variables` is read.
  mutable bool was_read = false;
};
using ScopePtr = std::shared_ptr<Scope>;

ScopePtr inside(const ScopePtr& parent) { return std::make_shared<Scope>(parent); }

enum class Flow { proceed, exit_loop, next_item };

/// What a search loop has found in the items of `list` from index `begin` on.
struct SearchCache {
  Value list;
  size_t begin = 0;
  std::optional<size_t> last_match;
};

bool is_sum(const Expression& expression) {
  return expression.kind == Expression::Kind::arithmetic &&
         (expression.operators[0] == Operator::add ||
          expression.operators[0] == Operator::concatenate);
}

class Evaluator {
 public:
  Text render(const Body& body, const Dict& variables) {
    const auto scope = std::make_shared<Scope>(nullptr, variables);
    scope->variables.set("namespace", keep<NamespaceFunction>(*this));
    try {
      return capture(body, scope);
    } catch (const InvalidArgument& error) {
      fail<InvalidArgument>("{} (chat template, line {})", error.what(), line_);
    }
  }

 private:
  struct Macro : Object {
    Macro(Evaluator& evaluator, const Statement& definition, ScopePtr scope)
        : evaluator(evaluator), definition(definition), scope(std::move(scope)) {}
    std::string_view type_name() const override { return "macro"; }
    bool callable() const override { return true; }
    Value call(const Arguments& arguments) const override {
      return evaluator.call_macro(*this, arguments);
    }

    Evaluator& evaluator;
    const Statement& definition;
    ScopePtr scope;
  };

  struct NamespaceFunction : Object {
    explicit NamespaceFunction(Evaluator& evaluator) : evaluator(evaluator) {}
    std::string_view type_name() const override { return "function"; }
    bool callable() const override { return true; }
    Value call(const Arguments& arguments) const override {
      return evaluator.keep<Namespace>(make_dict(arguments));
    }

    Evaluator& evaluator;
  };

  /// Macros and namespaces can refer to themselves, so the evaluator owns them and values do not.
  template <class T, class... Args>
  Value keep(Args&&... args) {
    spend_bytes(sizeof(T) + sizeof(Scope));
    kept_.push_back(std::make_unique<T>(std::forward<Args>(args)...));
    return std::shared_ptr<Object>(std::shared_ptr<Object>(), kept_.back().get());
  }

  Text capture(const Body& body, const ScopePtr& scope) {
    Text out;
    run(body, scope, out);
    return out;
  }

  Flow run(const Body& body, const ScopePtr& scope, Text& out) {
    const Nesting nesting;
    for (const Statement& statement : body) {
      line_ = statement.line;
      if (const Flow flow = run(statement, scope, out); flow != Flow::proceed) return flow;
    }
    return Flow::proceed;
  }

  Flow run(const Statement& statement, const ScopePtr& scope, Text& out) {
    const std::vector<Expression>& expressions = statement.expressions;
    switch (statement.kind) {
      case Statement::Kind::output:
        print(value_of(statement, scope), out);
        break;
      case Statement::Kind::assign:
        run_assignment(statement, scope);
        break;
      case Statement::Kind::branch:
        for (size_t i = 0; i < statement.bodies.size(); ++i) {
          if (i == expressions.size() || evaluate(expressions[i], *scope).truthy()) {
            return run(statement.bodies[i], scope, out);
          }
        }
        break;
      case Statement::Kind::loop:
        return run_loop(statement, scope, out);
      case Statement::Kind::macro:
        assign(expressions[0], keep<Macro>(*this, statement, scope), *scope);
        break;
      case Statement::Kind::call: {
        Arguments arguments = arguments_of(expressions[0], *scope);
        arguments.named.set("caller", keep<Macro>(*this, statement, scope));
        print(evaluate(expressions[0].operands[0], *scope).as_object().call(arguments), out);
        break;
      }
      case Statement::Kind::scope: {
        const ScopePtr inner = inside(scope);
        for (size_t i = 0; i < expressions.size(); i += 2) {
          assign(expressions[i], evaluate(expressions[i + 1], *scope), *inner);
        }
        return run(statement.bodies[0], inner, out);
      }
      case Statement::Kind::exit_loop:
        return Flow::exit_loop;
      case Statement::Kind::next_item:
        return Flow::next_item;
    }
    return Flow::proceed;
  }

  /// What an output or an assignment writes.
  Value value_of(const Statement& statement, const ScopePtr& scope) {
    if (!statement.bodies.empty()) captured_ = capture(statement.bodies[0], inside(scope));
    return evaluate(statement.expressions.back(), *scope);
  }

  /// In `set ns.x = ns.x + a + b`, the namespace releases the old value before the additions, so
  /// that they append in place and accumulating a string or a list takes linear time.
  void run_assignment(const Statement& statement, const ScopePtr& scope) {
    const Expression& target = statement.expressions[0];
    const Expression* leftmost = &statement.expressions.back();
    if (target.kind != Expression::Kind::attribute || !is_sum(*leftmost)) {
      return assign(target, value_of(statement, scope), *scope);
    }
    std::vector<const Expression*> sums;
    for (; is_sum(*leftmost); leftmost = &leftmost->operands[0]) sums.push_back(leftmost);
    std::ranges::reverse(sums);
    Value total = evaluate(*leftmost, *scope);
    std::vector<Value> addends;
    addends.reserve(sums.size());
    for (const Expression* sum : sums) addends.push_back(evaluate(sum->operands[1], *scope));
    assign(target, Value(), *scope);
    for (size_t i = 0; i < sums.size(); ++i) {
      total = apply(sums[i]->operators[0], std::move(total), addends[i]);
    }
    assign(target, std::move(total), *scope);
  }

  /// The items that a loop iterates over. A slice of a list and a call of `range` are not copied.
  Sequence evaluate_sequence(const Expression& source, const Scope& scope) {
    const auto operand = [&](size_t i) { return evaluate(source.operands[i], scope); };
    if (source.kind == Expression::Kind::slice) {
      const Value sliced = operand(0), start = operand(1), stop = operand(2), step = operand(3);
      if (!sliced.is(Type::list) || sliced.is_generator()) {
        return Sequence::from_list(iterate(slice_of(sliced, start, stop, step)));
      }
      return {sliced, resolve_slice(length_of(sliced), start, stop, step)};
    }
    if (source.kind == Expression::Kind::call &&
        source.operands[0].kind == Expression::Kind::variable &&
        source.operands[0].value.as_view() == "range" &&
        !find_variable(source.operands[0].value, scope)) {
      return {.indices = resolve_range(arguments_of(source, scope))};
    }
    return Sequence::from_list(iterate(evaluate(source, scope)));
  }

  /// Whether any of `items` satisfies the condition of a search loop. Each item of a list is tested
  /// once, however many of the list's suffixes are searched. Returns nothing if `items` is not a
  /// suffix, or if the condition reads mutable state.
  std::optional<bool> find_match(const Statement& statement, const Sequence& items) {
    const auto& [list, indices] = items;
    if (!list.is_defined() || indices.step != 1 ||
        indices.start + indices.size != length_of(list)) {
      return std::nullopt;
    }
    SearchCache& cache = search_caches_[&statement];
    if (!cache.list.is_defined() || &cache.list.as_list() != &list.as_list()) {
      cache = {list, length_of(list)};
    }
    const size_t begin = indices.start, initial_read_count = object_read_count_;
    std::optional<size_t> last_match;
    Scope scope;
    for (size_t i = begin; i < cache.begin; ++i) {
      assign(statement.expressions[0], list.as_list().items[i], scope);
      if (evaluate(statement.bodies[0][0].expressions[0], scope).truthy()) last_match = i;
      if (object_read_count_ != initial_read_count) return std::nullopt;
    }
    cache.begin = std::min(cache.begin, begin);
    if (!cache.last_match) cache.last_match = last_match;
    return cache.last_match >= begin;
  }

  Flow run_loop(const Statement& statement, const ScopePtr& scope, Text& out) {
    const Expression& target = statement.expressions[0];
    Sequence items = evaluate_sequence(statement.expressions[1], *scope);
    if (const auto found = statement.is_search ? find_match(statement, items) : std::nullopt) {
      return *found ? run(statement.bodies[0][0].bodies[0], scope, out) : Flow::proceed;
    }
    if (statement.expressions.size() > 2) {
      List chosen;
      Scope trial{scope};
      for (size_t i = 0; i < items.size(); ++i) {
        assign(target, items[i], trial);
        if (evaluate(statement.expressions[2], trial).truthy()) chosen.add(items[i]);
      }
      items = Sequence::from_list(std::move(chosen));
    }

    const auto loop = std::make_shared<Loop>(items);
    // As in jinja2, the else body runs unless some turn reached the end of the loop's body.
    bool completed_a_turn = false;
    ScopePtr turn;
    for (size_t i = 0; i < items.size(); ++i) {
      // One scope serves every turn, unless a macro holds on to it.
      if (turn.use_count() != 1) turn = inside(scope);
      turn->variables.clear();
      turn->variables.set(loop_name_, {loop});
      assign(target, items[i], *turn);
      turn->was_read = false;
      const size_t output_size = out.size(), write_count = namespace_write_count_;
      const Flow flow = run(statement.bodies[0], turn, out);
      if (flow == Flow::exit_loop) break;
      completed_a_turn |= flow == Flow::proceed;
      // An iteration that has no effect and reads neither its item nor `loop` would be repeated
      // exactly by all later ones. Templates write such loops in place of `break`.
      if (!turn->was_read && out.size() == output_size && namespace_write_count_ == write_count &&
          target.kind == Expression::Kind::variable) {
        break;
      }
      loop->advance();
    }
    if (completed_a_turn || statement.bodies.size() == 1) return Flow::proceed;
    return run(statement.bodies[1], inside(scope), out);
  }

  void assign(const Expression& target, Value value, Scope& scope) {
    if (target.kind == Expression::Kind::variable) {
      scope.variables.set(target.value, std::move(value));
    } else if (target.kind == Expression::Kind::attribute) {
      Namespace::from(evaluate(target.operands[0], scope)).set(target.value, std::move(value));
      ++namespace_write_count_;
    } else {
      const Items items(value);
      if (items.size() != target.operands.size()) {
        fail<InvalidArgument>("expected {} values to unpack, found {}", target.operands.size(),
                              items.size());
      }
      for (size_t i = 0; const Value& item : items) assign(target.operands[i++], item, scope);
    }
  }

  Value call_macro(const Macro& macro, const Arguments& arguments) {
    const std::vector<Expression>& parameters = macro.definition.expressions[1].operands;
    const ScopePtr scope = inside(macro.scope);
    Dict keywords;
    for (const auto& [name, value] : arguments.named.entries()) {
      const bool known = name.as_view() == "caller" ||
                         std::ranges::count(parameters, name, &Expression::value) > 0;
      (known ? scope->variables : keywords).set(name, value);
    }
    List surplus{.kind = List::Kind::tuple};
    for (size_t i = 0; const Value& value : arguments.positional) {
      i < parameters.size() ? scope->variables.set(parameters[i++].value, value)
                            : surplus.add(value);
    }
    scope->variables.set(kwargs_name_, std::move(keywords));
    scope->variables.set(varargs_name_, std::move(surplus));
    for (const Expression& parameter : parameters) {
      if (scope->variables.find(parameter.value)) continue;
      scope->variables.set(parameter.value, parameter.operands.empty()
                                                ? Value::undefined(parameter.value)
                                                : evaluate(parameter.operands[0], *scope));
    }
    return capture(macro.definition.bodies[0], scope);
  }

  /// Leaves line_ at the innermost expression that fails.
  Value evaluate(const Expression& expression, const Scope& scope) {
    const Nesting nesting;
    const int outer = std::exchange(line_, expression.line);
    Value value = compute(expression, scope);
    line_ = outer;
    return value;
  }

  Value compute(const Expression& expression, const Scope& scope) {
    using Kind = Expression::Kind;
    const auto operand = [&](size_t i) { return evaluate(expression.operands[i], scope); };
    switch (expression.kind) {
      case Kind::constant:
        return expression.value;
      case Kind::variable:
        return look_up(expression.value, scope);
      case Kind::captured:
        return captured_;
      case Kind::list:
      case Kind::tuple:
      case Kind::dict:
        return collect(expression, scope);
      case Kind::negation:
        return !operand(0).truthy();
      case Kind::conditional:
        return operand(operand(0).truthy() ? 1 : 2);
      default:
        return continue_from(operand(0), expression, scope);
    }
  }

  /// The expressions that do something to the value of their first operand.
  Value continue_from(Value first, const Expression& expression, const Scope& scope) {
    using Kind = Expression::Kind;
    const auto operand = [&](size_t i) { return evaluate(expression.operands[i], scope); };
    switch (expression.kind) {
      case Kind::attribute:
        object_read_count_ += first.is(Type::object);
        return attribute_of(first, expression.value);
      case Kind::item:
        object_read_count_ += first.is(Type::object);
        return item_of(first, operand(1));
      case Kind::slice:
        return slice_of(first, operand(1), operand(2), operand(3));
      case Kind::call:
        return first.as_object().call(arguments_of(expression, scope));
      case Kind::filter:
        return apply_filter(expression.value.as_view(), first, arguments_of(expression, scope));
      case Kind::test:
        return apply_test(expression.value.as_view(), first, arguments_of(expression, scope));
      case Kind::arithmetic:
        return apply(expression.operators[0], std::move(first), operand(1));
      case Kind::comparison:
        for (size_t i = 0; i < expression.operators.size(); ++i) {
          Value left = std::exchange(first, operand(i + 1));
          if (!apply(expression.operators[i], std::move(left), first).truthy()) return false;
        }
        return true;
      case Kind::conjunction:
        return first.truthy() ? operand(1) : first;
      case Kind::disjunction:
        return first.truthy() ? first : operand(1);
      default:
        return first;
    }
  }

  /// Null if `name` is in no scope.
  static const Value* find_variable(const Value& name, const Scope& innermost) {
    for (const Scope* scope = &innermost; scope; scope = scope->parent.get()) {
      if (const Value* value = scope->variables.find(name)) {
        scope->was_read = true;
        return value;
      }
    }
    return nullptr;
  }

  static Value look_up(const Value& name, const Scope& scope) {
    const Value* value = find_variable(name, scope);
    return value ? *value : find_global(name);
  }

  Value collect(const Expression& literal, const Scope& scope) {
    List list{.kind =
                  literal.kind == Expression::Kind::tuple ? List::Kind::tuple : List::Kind::list};
    for (const Expression& item : literal.operands) list.add(evaluate(item, scope));
    if (literal.kind != Expression::Kind::dict) return list;
    Dict dict;
    for (size_t i = 0; i < list.items.size(); i += 2) dict.set(list.items[i], list.items[i + 1]);
    return dict;
  }

  Arguments arguments_of(const Expression& call, const Scope& scope) {
    Arguments arguments;
    for (const Expression& argument : std::span(call.operands).subspan(1)) {
      if (argument.kind == Expression::Kind::keyword) {
        arguments.named.set(argument.value, evaluate(argument, scope));
      } else {
        arguments.positional.push_back(evaluate(argument, scope));
      }
    }
    return arguments;
  }

  const Value loop_name_ = "loop";
  const Value varargs_name_ = "varargs";
  const Value kwargs_name_ = "kwargs";
  std::vector<std::unique_ptr<Object>> kept_;
  std::unordered_map<const Statement*, SearchCache> search_caches_;
  size_t namespace_write_count_ = 0;
  size_t object_read_count_ = 0;
  Value captured_;
  int line_ = 0;
};

}  // namespace

Text render(const Body& body, const Dict& variables) {
  const Budget budget;
  return Evaluator().render(body, variables);
}

}  // namespace treadle::jinja
