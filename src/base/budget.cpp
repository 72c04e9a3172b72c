#include "base/budget.h"

#include <algorithm>
#include <mutex>
#include <utility>
#include <vector>

#include "base/error.h"

namespace treadle {

struct Budget::State {
  /// The part of a tenant's `amount` that comes from the common pool.
  int64_t get_pooled_amount(int64_t amount) const {
    return std::max<int64_t>(amount - guaranteed_share, 0);
  }

  /// How far a reservation of `amount` may fill the pool.
  int64_t get_pool_limit(int64_t amount) const {
    return pool_size - (amount > kSmallAmount ? pool_size / 8 : 0);
  }

  /// Adds `delta` to a tenant's amount, unless that takes the pool past `pool_limit`.
  bool try_add(int tenant, int64_t delta, int64_t pool_limit) {
    const std::scoped_lock lock(mutex);
    int64_t& amount = tenant_amounts[tenant];
    const int64_t pooled_delta = get_pooled_amount(amount + delta) - get_pooled_amount(amount);
    if (pooled_delta > 0 && pooled_amount + pooled_delta > pool_limit) return false;
    amount += delta;
    pooled_amount += pooled_delta;
    used_amount += delta;
    return true;
  }

  const int64_t limit;
  const int64_t guaranteed_share;
  const int64_t pool_size;
  const std::string unit;
  const std::string flag;

  std::vector<int64_t> tenant_amounts;
  int64_t pooled_amount = 0;
  int64_t used_amount = 0;
  std::mutex mutex;
};

Budget::Budget(int64_t limit, int tenant_count, std::string unit, std::string flag) {
  const int64_t share = tenant_count > 1 ? limit / 2 / tenant_count : 0;
  state_ = std::make_shared<State>(limit, share, limit - share * tenant_count, std::move(unit),
                                   std::move(flag), std::vector<int64_t>(tenant_count));
}

Reservation Budget::reserve(int tenant, int64_t amount) const {
  Reservation reservation;
  reservation.budget_ = state_;
  reservation.tenant_ = tenant;
  reservation.resize(amount);
  return reservation;
}

int64_t Budget::get_used_amount() const {
  if (!state_) return 0;
  const std::scoped_lock lock(state_->mutex);
  return state_->used_amount;
}

Reservation::Reservation(Reservation&& other) noexcept { *this = std::move(other); }

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  release();
  budget_ = std::move(other.budget_);
  tenant_ = other.tenant_;
  amount_ = std::exchange(other.amount_, 0);
  return *this;
}

Reservation::~Reservation() { release(); }

void Reservation::check_amount(int64_t amount) const {
  if (!budget_) return;
  const Budget::State& budget = *budget_;
  const int64_t max_amount = budget.guaranteed_share + budget.get_pool_limit(amount);
  if (amount <= max_amount) return;
  fail<InvalidArgument>("the request needs {} {}, but one request can have {} ({} is {})", amount,
                        budget.unit, max_amount, budget.flag, budget.limit);
}

void Reservation::resize(int64_t amount) {
  if (budget_ && amount != amount_) {
    if (amount > amount_) check_amount(amount);
    Budget::State& budget = *budget_;
    if (!budget.try_add(tenant_, amount - amount_, budget.get_pool_limit(amount))) {
      fail<Overloaded>("the server is overloaded: {} more {} are not available ({} is {})",
                       amount - amount_, budget.unit, budget.flag, budget.limit);
    }
  }
  amount_ = amount;
}

void Reservation::release() noexcept {
  if (budget_ && amount_ > 0) budget_->try_add(tenant_, -amount_, 0);
  amount_ = 0;
}

}  // namespace treadle
