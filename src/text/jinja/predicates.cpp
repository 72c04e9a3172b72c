// What Jinja calls tests: the names that follow `is`.

#include "base/error.h"
#include "text/jinja/function.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace treadle::jinja {
namespace {

template <Type... types>
Value is_of(const Value& self, const Arguments&) {
  return (self.is(types) || ...);
}

template <bool wanted>
Value is_boolean(const Value& self, const Arguments&) {
  return self.is(Type::boolean) && self.truthy() == wanted;
}

template <Operator op>
Value compares(const Value& self, const Arguments& in) {
  return apply(op, self, in.only());
}

template <int remainder>
Value has_parity(const Value& self, const Arguments&) {
  return apply(Operator::modulo, self, 2) == remainder;
}

template <Case wanted>
Value is_case(const Value& self, const Arguments&) {
  return has_case(to_string(self).as_view(), wanted);
}

constexpr Builtin kIsIterable = is_of<Type::undefined, Type::text, Type::list, Type::dict>;

Value is_sequence(const Value& self, const Arguments& in) {
  return kIsIterable(self, in).truthy() && !self.is_generator();
}

Value is_defined(const Value& self, const Arguments&) { return self.is_defined(); }

Value is_callable(const Value& self, const Arguments&) {
  return !self.is_defined() || (self.is(Type::object) && self.as_object().callable());
}

Value is_divisible(const Value& self, const Arguments& in) {
  return apply(Operator::modulo, self, in.only()) == 0;
}

Value is_same(const Value& self, const Arguments& in) {
  const Value other = in.only();
  return self.type() == other.type() && self == other;
}

const Builtins kTests = {
    {"boolean", is_of<Type::boolean>},
    {"callable", is_callable},
    {"defined", is_defined},
    {"divisibleby", is_divisible},
    {"even", has_parity<0>},
    {"false", is_boolean<false>},
    {"float", is_of<Type::real>},
    {"in", compares<Operator::in>},
    {"integer", is_of<Type::integer>},
    {"iterable", kIsIterable},
    {"lower", is_case<Case::lower>},
    {"mapping", is_of<Type::dict>},
    {"none", is_of<Type::none>},
    {"number", is_of<Type::boolean, Type::integer, Type::real>},
    {"odd", has_parity<1>},
    {"sameas", is_same},
    {"sequence", is_sequence},
    {"string", is_of<Type::text>},
    {"true", is_boolean<true>},
    {"undefined", is_of<Type::undefined>},
    {"upper", is_case<Case::upper>},
    {"==", compares<Operator::equal>},
    {"eq", compares<Operator::equal>},
    {"equalto", compares<Operator::equal>},
    {"!=", compares<Operator::not_equal>},
    {"ne", compares<Operator::not_equal>},
    {"<", compares<Operator::less>},
    {"lt", compares<Operator::less>},
    {"lessthan", compares<Operator::less>},
    {"<=", compares<Operator::less_equal>},
    {"le", compares<Operator::less_equal>},
    {">", compares<Operator::greater>},
    {"gt", compares<Operator::greater>},
    {"greaterthan", compares<Operator::greater>},
    {">=", compares<Operator::greater_equal>},
    {"ge", compares<Operator::greater_equal>},
};

}  // namespace

bool apply_test(std::string_view name, const Value& self, const Arguments& arguments) {
  const auto found = kTests.find(name);
  if (found == kTests.end()) fail<InvalidArgument>("there is no test named '{}'", name);
  return found->second(self, arguments).truthy();
}

}  // namespace treadle::jinja
