#pragma once

#include <cstddef>

namespace treadle::jinja {

inline constexpr size_t kMaxSourceBytes = size_t{1} << 20;
/// Of tags inside tags, and of the tree of one expression.
inline constexpr int kMaxSyntaxDepth = 200;
/// Of lists and dicts inside one another.
inline constexpr int kMaxValueDepth = 128;
/// Of tags, expressions and macro calls under way at once.
inline constexpr int kMaxRecursion = 1000;
/// Of any string, the output included.
inline constexpr size_t kMaxTextBytes = size_t{64} << 20;
inline constexpr size_t kMaxListItems = size_t{4} << 20;
/// Of one rendering. An operation is a node evaluated, or kBytesPerOperation bytes made or read, so
/// this bounds memory as well as time.
inline constexpr size_t kMaxOperations = 30'000'000;
inline constexpr size_t kBytesPerOperation = 16;
/// Of the JSON values and keys that one rendering converts, tool call arguments included.
inline constexpr size_t kMaxJsonValues = 1'000'000;

/// While it lives, what this thread spends counts against kMaxOperations and kMaxJsonValues. A
/// nested Budget shares the outermost one's counters.
class Budget {
 public:
  Budget();
  Budget(const Budget&) = delete;
  ~Budget();

 private:
  bool is_outermost_;
};

/// These throw InvalidArgument once the budget is gone, and do nothing outside a Budget.
void spend(size_t operations);
void count_json_value();
inline void spend_bytes(size_t bytes) { spend(1 + bytes / kBytesPerOperation); }

/// One level of recursion on this thread. Throws InvalidArgument past `limit` levels.
class Nesting {
 public:
  explicit Nesting(int limit = kMaxRecursion);
  Nesting(const Nesting&) = delete;
  ~Nesting();
};

/// Throws InvalidArgument if `depth` is past `limit`.
void check_depth(int depth, int limit);

}  // namespace treadle::jinja
