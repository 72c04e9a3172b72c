#pragma once

#include "text/jinja/value.h"

// Slices and ranges in constant space. These throw InvalidArgument where Python raises.
namespace treadle::jinja {

/// The integers `start`, `start + step` and so on.
struct Progression {
  Integer start = 0;
  Integer step = 1;
  size_t size = 0;
};

/// The indices that `[start:stop:step]` selects from `length` items. An omitted bound is None.
Progression resolve_slice(Integer length, const Value& start, const Value& stop, const Value& step);
/// The integers of `range(arguments)`.
Progression resolve_range(const Arguments& arguments);

/// The items of `list` at `indices`, or `indices` themselves if `list` is undefined.
struct Sequence {
  static Sequence from_list(const Value& list);

  size_t size() const { return indices.size; }
  Value operator[](size_t index) const;
  List to_list() const;

  Value list;
  Progression indices;
};

}  // namespace treadle::jinja
