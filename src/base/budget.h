#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "treadle/types.h"

namespace treadle {

/// A budget is exhausted. The same request may succeed later.
class Overloaded : public Error {
 public:
  using Error::Error;
};

class Reservation;

/// A limit on an amount, such as bytes, that tenants reserve parts of. A tenant is an index that
/// stands for one API key. Copies refer to the same budget. Thread-safe.
///
/// With several tenants, half of the limit is split evenly into guaranteed shares, so that no
/// tenant can lock another out. The rest is a common pool. A reservation over `kSmallAmount` leaves
/// an eighth of that pool to smaller ones.
class Budget {
 public:
  static constexpr int64_t kSmallAmount = 64 << 10;

  /// An unlimited budget.
  Budget() = default;
  /// Error messages give amounts in `unit`, and name the limit by the `flag` that sets it.
  Budget(int64_t limit, int tenant_count, std::string unit, std::string flag);

  /// Throws as `Reservation::resize` does.
  Reservation reserve(int tenant, int64_t amount = 0) const;
  int64_t get_used_amount() const;

 private:
  friend class Reservation;
  struct State;
  std::shared_ptr<State> state_;
};

/// Holds an amount of a budget until it is destroyed. A default-constructed one has no limit.
class Reservation {
 public:
  Reservation() = default;
  Reservation(Reservation&& other) noexcept;
  Reservation& operator=(Reservation&& other) noexcept;
  ~Reservation();

  int64_t amount() const { return amount_; }
  /// Shrinking always succeeds. Growing throws Overloaded if the budget is exhausted, or
  /// InvalidArgument if `amount` would not fit even in an unused one, and then changes nothing.
  void resize(int64_t amount);
  /// Throws the InvalidArgument that `resize` would.
  void check_amount(int64_t amount) const;
  void release() noexcept;

 private:
  friend class Budget;
  std::shared_ptr<Budget::State> budget_;
  int tenant_ = 0;
  int64_t amount_ = 0;
};

}  // namespace treadle
