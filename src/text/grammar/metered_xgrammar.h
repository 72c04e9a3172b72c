#pragma once

// xgrammar's public API, as it is built here. Inside its namespace, `std` names the namespace
// below, so its containers and searches are charged to the calling thread's WorkBudget. The
// container types are part of its symbols' names, so code that omits this header fails to link.
// This header is also compiled as C++17.

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <memory>
#include <unordered_set>
#include <vector>

#include "text/grammar/checkpoint.h"

namespace treadle::grammar {

template <class T>
struct MeteredAllocator {
  using value_type = T;

  static constexpr int64_t kUnitsPerAllocation = 32;
  static constexpr int64_t kBytesPerUnit = 32;

  MeteredAllocator() = default;
  template <class U>
  MeteredAllocator(const MeteredAllocator<U>& /*other*/) {}

  T* allocate(size_t count) {
    const auto bytes = static_cast<int64_t>(count * sizeof(T));
    unreported_bytes += bytes;
    charge_work(kUnitsPerAllocation + bytes / kBytesPerUnit);
    return std::allocator<T>().allocate(count);
  }

  void deallocate(T* data, size_t count) {
    unreported_bytes -= static_cast<int64_t>(count * sizeof(T));
    std::allocator<T>().deallocate(data, count);
  }

  bool operator==(const MeteredAllocator& /*other*/) const { return true; }
  bool operator!=(const MeteredAllocator& /*other*/) const { return false; }
};

}  // namespace treadle::grammar

namespace xgrammar::std {

using namespace ::std;

template <class T>
using vector = ::std::vector<T, treadle::grammar::MeteredAllocator<T>>;

template <class T, class Hash = ::std::hash<T>, class Equal = ::std::equal_to<T>>
using unordered_set = ::std::unordered_set<T, Hash, Equal, treadle::grammar::MeteredAllocator<T>>;

template <class Iterator, class Predicate>
Iterator find_if(Iterator first, Iterator last, Predicate predicate) {
  treadle::grammar::charge_work(::std::distance(first, last));
  return ::std::find_if(first, last, predicate);
}

}  // namespace xgrammar::std

#include <xgrammar/xgrammar.h>
