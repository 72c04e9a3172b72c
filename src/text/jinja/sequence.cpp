#include "text/jinja/sequence.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/function.h"

namespace treadle::jinja {
namespace {

/// The limit of Jinja's sandbox.
constexpr Integer kMaxRange = 100'000;

/// The length of `range(start, stop, step)`. `step` is not zero.
Integer count_steps(Integer start, Integer stop, Integer step) {
  const Integer distance = step > 0 ? stop - start : start - stop;
  return distance <= 0 ? 0 : (distance - 1) / (step > 0 ? step : -step) + 1;
}

}  // namespace

Progression resolve_slice(Integer length, const Value& start, const Value& stop,
                          const Value& step) {
  const Integer stride = step.is(Type::none) ? 1 : step.as_integer();
  if (stride == 0) fail<InvalidArgument>("a slice's step is zero");
  const Integer lowest = stride > 0 ? 0 : -1, highest = length + lowest;
  const auto bound = [&](const Value& given, Integer fallback) {
    if (given.is(Type::none)) return fallback;
    return std::clamp(given.as_integer() + (given.as_integer() < 0 ? length : 0), lowest, highest);
  };
  const Integer begin = bound(start, stride > 0 ? lowest : highest);
  const Integer end = bound(stop, stride > 0 ? highest : lowest);
  return {begin, stride, static_cast<size_t>(count_steps(begin, end, stride))};
}

Progression resolve_range(const Arguments& arguments) {
  const auto [first, second, third] = arguments.bind({{"start"}, {"stop", None{}}, {"step", 1}});
  const bool from_zero = second.is(Type::none);
  const Integer stop = (from_zero ? first : second).as_integer(), step = third.as_integer();
  if (step == 0) fail<InvalidArgument>("a range's step is zero");
  const Integer start = from_zero ? 0 : first.as_integer();
  const Integer size = count_steps(start, stop, step);
  if (size > kMaxRange) fail<InvalidArgument>("a range is over {} long", kMaxRange);
  return {start, step, static_cast<size_t>(size)};
}

Sequence Sequence::from_list(const Value& list) {
  return {list, {.size = list.as_list().items.size()}};
}

Value Sequence::operator[](size_t index) const {
  const Integer number = indices.start + indices.step * static_cast<Integer>(index);
  return list.is_defined() ? list.as_list().items[number] : number;
}

List Sequence::to_list() const {
  List copy{.kind = list.is_defined() ? list.as_list().kind : List::Kind::list};
  for (size_t i = 0; i < size(); ++i) copy.add((*this)[i]);
  return copy;
}

}  // namespace treadle::jinja
