#pragma once

#include <atomic>
#include <cstdint>
#include <stop_token>

namespace treadle::grammar {

/// Approximate, on a current server CPU. Limits are written in terms of it.
inline constexpr int64_t kUnitsPerMillisecond = 500'000;

/// Limits on the work and memory of instrumented code (see checkpoint.h). Work is counted, not
/// timed, so whether a limit is exceeded does not depend on the machine's speed or load.
class WorkBudget {
 public:
  struct Limits {
    int64_t max_work_units = INT64_MAX;
    int64_t max_bytes = INT64_MAX;  ///< Allocated minus freed.
    /// The message of the InvalidArgument thrown beyond either limit.
    const char* error_message = "";
  };

  /// Charges the calling thread's work to `budget`, or to none if it is null, during its lifetime.
  class Scope {
   public:
    explicit Scope(WorkBudget* budget);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    WorkBudget* outer_budget_;
  };

  explicit WorkBudget(Limits limits, std::stop_token stop_token = {})
      : limits_(limits), stop_token_(std::move(stop_token)) {}

  /// Returns `function()`. Interrupts it with `check_limits`'s exceptions, after which the objects
  /// that it was modifying can only be destroyed.
  template <class Function>
  auto run(const Function& function) {
    const Scope scope(this);
    return function();
  }

  int64_t get_work_units() const { return work_units_; }
  int64_t get_bytes() const { return bytes_; }

  void add_usage(int64_t work_units, int64_t bytes);
  /// Throws Error if the stop token is stopped, and InvalidArgument if a limit is exceeded.
  void check_limits() const;

 private:
  Limits limits_;
  std::stop_token stop_token_;
  std::atomic<int64_t> work_units_ = 0;
  std::atomic<int64_t> bytes_ = 0;
};

/// Throws Error if `stop_token` is stopped.
void throw_if_cancelled(const std::stop_token& stop_token);

}  // namespace treadle::grammar
