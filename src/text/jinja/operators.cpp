#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/function.h"
#include "text/jinja/limits.h"
#include "text/jinja/printing.h"
#include "text/jinja/sequence.h"

namespace treadle::jinja {
namespace {

/// Results stay under this, so that no sum or negation of them overflows.
constexpr double kMaxInteger = 1e36;

double real_arithmetic(Operator op, double a, double b) {
  if (op == Operator::add) return a + b;
  if (op == Operator::subtract) return a - b;
  if (op == Operator::multiply) return a * b;
  if (op == Operator::power) return std::pow(a, b);
  if (b == 0) fail<InvalidArgument>("division by zero");
  if (op == Operator::divide) return a / b;
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return op == Operator::modulo ? remainder : std::round((a - remainder) / b);
}

Integer integer_arithmetic(Operator op, Integer a, Integer b) {
  if (op == Operator::add) return a + b;
  if (op == Operator::subtract) return a - b;
  if (op == Operator::multiply) return a * b;
  if (op == Operator::power) {
    if (b == 0) return 1;
    const Integer root = integer_arithmetic(op, a, b / 2);
    return root * root * (b % 2 ? a : 1);
  }
  const Integer quotient = a / b - (a % b != 0 && (a < 0) != (b < 0));
  return op == Operator::modulo ? a - quotient * b : quotient;
}

Value arithmetic(Operator op, const Value& left, const Value& right) {
  const double real = real_arithmetic(op, left.as_real(), right.as_real());
  if (!left.is_integral() || !right.is_integral() || op == Operator::divide ||
      (op == Operator::power && right.as_integer() < 0)) {
    return real;
  }
  if (std::abs(real) >= kMaxInteger) fail<InvalidArgument>("an integer is too large");
  return integer_arithmetic(op, left.as_integer(), right.as_integer());
}

Value add(Value left, const Value& right) {
  if (left.is(Type::text)) {
    left.append_text(right.as_text());
    return left;
  }
  if (!left.is(Type::list)) return arithmetic(Operator::add, left, right);
  if (left.as_list().kind != right.as_list().kind) right.fail_expected(left.type_name());
  left.append_items(right.as_list());
  return left;
}

Value repeat(const Value& sequence, Integer times) {
  const size_t count = std::clamp<Integer>(times, 0, kMaxTextBytes + 1);
  if (sequence.is(Type::text)) {
    Text text;
    text.append_repeated(sequence.as_text(), count);
    return text;
  }
  const std::vector<Value>& items = sequence.as_list().items;
  List list{.kind = sequence.as_list().kind};
  for (size_t i = 0; i < count * items.size(); ++i) list.add(items[i % items.size()]);
  return list;
}

bool is_sequence(const Value& value) {
  return value.is(Type::text) || (value.is(Type::list) && !value.is_generator());
}

bool contains(const Value& container, const Value& item) {
  if (container.is(Type::dict)) {
    if (item.is(Type::dict) || item.type_name() == "list") item.fail_expected("a hashable key");
    return container.as_dict().find(item) != nullptr;
  }
  if (container.is(Type::text)) return container.as_text().find_first(item.as_text()) != kNotFound;
  return iterate(container).as_list().contains(item);
}

/// Characters [begin, end).
Text substring(const Text& text, size_t begin, size_t end) {
  const size_t offset = skip_characters(text.view(), 0, begin);
  return text.slice(offset, skip_characters(text.view(), offset, end - begin));
}

}  // namespace

Value apply(Operator op, Value left, const Value& right) {
  switch (op) {
    case Operator::add:
      return add(std::move(left), right);
    case Operator::concatenate:
      return add(left.is(Type::text) ? std::move(left) : to_string(left), to_string(right));
    case Operator::multiply:
      if (is_sequence(left)) return repeat(left, right.as_integer());
      if (is_sequence(right)) return repeat(right, left.as_integer());
      return arithmetic(op, left, right);
    case Operator::modulo:
      if (left.is(Type::text)) return format_percent(left.as_text(), right);
      return arithmetic(op, left, right);
    case Operator::equal:
      return left == right;
    case Operator::not_equal:
      return left != right;
    case Operator::less:
      return less(left, right);
    case Operator::less_equal:
      return less(left, right) || left == right;
    case Operator::greater:
      return less(right, left);
    case Operator::greater_equal:
      return less(right, left) || left == right;
    case Operator::in:
      return contains(right, left);
    case Operator::not_in:
      return !contains(right, left);
    default:
      return arithmetic(op, left, right);
  }
}

bool less(const Value& left, const Value& right) {
  spend(1);
  if (left.is(Type::text)) {
    spend_bytes(std::min(left.as_text().size(), right.as_text().size()));
    return left.as_view() < right.as_view();
  }
  if (left.is(Type::list)) {
    if (left.as_list().kind != right.as_list().kind) right.fail_expected(left.type_name());
    const auto &a = left.as_list().items, &b = right.as_list().items;
    const auto [in_a, in_b] = std::ranges::mismatch(a, b);
    return in_b != b.end() && (in_a == a.end() || less(*in_a, *in_b));
  }
  if (left.is_integral() && right.is_integral()) return left.as_integer() < right.as_integer();
  return left.as_real() < right.as_real();
}

Value attribute_of(const Value& value, const Value& name) {
  if (auto method = find_method(value, name)) return *std::move(method);
  return item_of(value, name);
}

Value item_of(const Value& value, const Value& key) {
  if (!value.is_defined()) value.fail_expected("a list or a dict");
  if (value.is(Type::dict)) {
    if (const Value* item = value.as_dict().find(key)) return *item;
  }
  if (key.is(Type::text)) {
    if (value.is(Type::object)) return value.as_object().attribute(key);
    return find_method(value, key).value_or(Value::undefined(key));
  }
  if (!is_sequence(value) || !key.is_integral()) return {};
  const Integer length = length_of(value);
  const Integer index = key.as_integer() + (key.as_integer() < 0 ? length : 0);
  if (index < 0 || index >= length) return {};
  if (value.is(Type::text)) return substring(value.as_text(), index, index + 1);
  return value.as_list().items[index];
}

Value slice_of(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!is_sequence(value)) value.fail_expected("a list or a string");
  const Progression indices = resolve_slice(length_of(value), start, stop, step);
  if (value.is(Type::text) && indices.step == 1) {
    return substring(value.as_text(), indices.start, indices.start + indices.size);
  }

  List part = Sequence{iterate(value), indices}.to_list();
  if (!value.is(Type::text)) return part;
  Text text;
  for (const Value& character : part.items) text.append(character.as_text());
  return text;
}

size_t length_of(const Value& value) {
  if (!value.is_defined()) return 0;
  if (value.is(Type::dict)) return value.as_dict().entries().size();
  if (!is_sequence(value)) value.fail_expected("something with a length");
  return value.is(Type::text) ? count_characters(value.as_view()) : value.as_list().items.size();
}

Value iterate(const Value& value) {
  if (value.is(Type::list)) return value;
  List list;
  if (value.is(Type::dict)) {
    for (const Dict::Entry& entry : value.as_dict().entries()) list.add(entry.first);
  } else if (value.is(Type::text)) {
    const Text& text = value.as_text();
    for (size_t at = 0, next = 0; at < text.size(); at = next) {
      next = skip_characters(text.view(), at, 1);
      list.add(text.slice(at, next));
    }
  } else if (value.is_defined()) {
    value.fail_expected("something iterable");
  }
  return list;
}

List pairs_of(const Dict& dict) {
  List pairs;
  for (const auto& [key, value] : dict.entries()) pairs.add(make_tuple(key, value));
  return pairs;
}

}  // namespace treadle::jinja
