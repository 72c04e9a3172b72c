#pragma once

#include "text/jinja/value.h"

// Python's operators, and its ways to look inside a value. All throw InvalidArgument where Python
// raises.
namespace treadle::jinja {

enum class Operator {
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  modulo,
  power,
  concatenate,
  equal,
  not_equal,
  less,
  less_equal,
  greater,
  greater_equal,
  in,
  not_in,
};

Value apply(Operator op, Value left, const Value& right);
bool less(const Value& left, const Value& right);

/// a.name prefers a method to a key, and a[key] a key to a method. Both may give undefined.
Value attribute_of(const Value& value, const Value& name);
Value item_of(const Value& value, const Value& key);
/// A bound that is left out is None.
Value slice_of(const Value& value, const Value& start, const Value& stop, const Value& step);

size_t length_of(const Value& value);
/// A list of what a loop over `value` sees.
Value iterate(const Value& value);

/// The items of a value, for a range-based for.
class Items {
 public:
  explicit Items(const Value& value) : list_(iterate(value)) {}
  auto begin() const { return list_.as_list().items.begin(); }
  auto end() const { return list_.as_list().items.end(); }
  size_t size() const { return list_.as_list().items.size(); }

 private:
  Value list_;
};

/// A list of (key, value).
List pairs_of(const Dict& dict);

}  // namespace treadle::jinja
