#include "text/jinja/limits.h"

#include <optional>

#include "base/error.h"

namespace treadle::jinja {
namespace {

thread_local std::optional<size_t> operations_left;
thread_local size_t json_value_count = 0;
thread_local int recursion = 0;

}  // namespace

Budget::Budget() : is_outermost_(!operations_left) {
  if (!is_outermost_) return;
  operations_left = kMaxOperations;
  json_value_count = 0;
}

Budget::~Budget() {
  if (is_outermost_) operations_left.reset();
}

void count_json_value() {
  if (operations_left && ++json_value_count > kMaxJsonValues) {
    fail<InvalidArgument>(
        "the messages, tools and template variables have more than {} JSON values and keys",
        kMaxJsonValues);
  }
}

void spend(size_t operations) {
  if (!operations_left) return;
  if (operations > *operations_left) {
    fail<InvalidArgument>("rendering takes more than {} operations", kMaxOperations);
  }
  *operations_left -= operations;
}

Nesting::Nesting(int limit) {
  check_depth(recursion + 1, limit);
  spend(1);
  ++recursion;
}

Nesting::~Nesting() { --recursion; }

void check_depth(int depth, int limit) {
  if (depth > limit) fail<InvalidArgument>("nesting is deeper than {} levels", limit);
}

}  // namespace treadle::jinja
