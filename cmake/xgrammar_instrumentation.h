// Included before each of xgrammar's sources. It charges all their loops to the calling thread's
// WorkBudget, which interrupts them with an exception. It names none of xgrammar's functions, so
// the loops of a new release are instrumented too.

#pragma once

// The standard headers that xgrammar uses come first, so that the macros below leave them alone.
#include <algorithm>
#include <any>
#include <array>
#include <atomic>
#include <bitset>
#include <cassert>
#include <cctype>
#include <charconv>
#include <chrono>
#include <climits>
#include <cmath>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <exception>
#include <functional>
#include <future>
#include <iomanip>
#include <iostream>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <queue>
#include <set>
#include <shared_mutex>
#include <sstream>
#include <stack>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <variant>

// Its type traits must name the standard containers, so it precedes their aliases.
#include "support/reflection.h"
#include "text/grammar/metered_xgrammar.h"

// xgrammar assigns picojson's arrays to its own vectors.
namespace picojson {
namespace std = ::xgrammar::std;
}
#include "picojson.h"

namespace xgrammar {

// Work on a thread that xgrammar starts would have no budget, so starting one does not compile.
namespace std {
struct thread {
  thread() = delete;
  static unsigned hardware_concurrency() { return ::std::thread::hardware_concurrency(); }
};
struct jthread;
void async() = delete;
}  // namespace std

// Replaces xgrammar's pool. If its header's include guard is renamed, this is a redefinition.
#define XGRAMMAR_SUPPORT_THREAD_POOL_H_
class ThreadPool {
 public:
  explicit ThreadPool(int thread_count) : thread_count_(thread_count) {}

  void Execute(std::function<void()> task) { tasks_.push_back(std::move(task)); }
  void Join() { treadle::grammar::run_tasks(std::exchange(tasks_, {}), thread_count_); }

 private:
  int thread_count_;
  ::std::vector<std::function<void()>> tasks_;
};

}  // namespace xgrammar

/// The parser's cache of FSM state flags, its only table of this type. It has a row for each rule,
/// and every row spans the states of all rules, so it is quadratic in the size of the grammar. A
/// state belongs to one rule, so the rules can share one row. Any other use does not compile.
template <>
class std::vector<xgrammar::std::vector<uint8_t>,
                  treadle::grammar::MeteredAllocator<xgrammar::std::vector<uint8_t>>> {
 public:
  explicit vector(size_t row_count) : row_count_(row_count) {}

  size_t size() const { return row_count_; }
  xgrammar::std::vector<uint8_t>& operator[](size_t /*rule_index*/) { return row_; }

 private:
  size_t row_count_;
  xgrammar::std::vector<uint8_t> row_;
};

namespace treadle::grammar {

/// Counts a loop's iterations in a register, which leaves the loop vectorizable. The checkpoint is
/// at the start of each loop, so at most one pass over a container runs between two of them.
struct LoopCounter {
  LoopCounter() { charge_work(1); }
  ~LoopCounter() { units_until_checkpoint -= iteration_count; }

  int64_t iteration_count = 0;
};

}  // namespace treadle::grammar

// xgrammar's disabled assertions are `while (false)` loops, which would each be charged.
#include "support/logging.h"
#undef XGRAMMAR_DCHECK
#define XGRAMMAR_DCHECK(condition) \
  if (true) {                      \
  } else                           \
    XGRAMMAR_ICHECK(condition)

// clang-format off
#define for(...)                                                         \
  if (::treadle::grammar::LoopCounter treadle_loop; false) {} else       \
  for (__VA_ARGS__) if (++treadle_loop.iteration_count, false) {} else
#define while(...) while (::treadle::grammar::charge_work(1), (__VA_ARGS__))
// clang-format on
