#include "base/budget.h"

#include <gmock/gmock.h>

namespace treadle {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Budget, OneTenantMayUseAllOfIt) {
  const Budget budget(100, 1, "bytes", "--flag");
  Reservation first = budget.reserve(0, 100);
  EXPECT_THAT([&] { budget.reserve(0, 1); }, ThrowsMessage<Overloaded>(HasSubstr("--flag is 100")));
  first.resize(40);
  const Reservation second = budget.reserve(0, 60);
  EXPECT_THROW(first.resize(41), Overloaded);
  EXPECT_EQ(budget.get_used_amount(), 100);
  first = {};
  EXPECT_EQ(budget.get_used_amount(), 60);
}

TEST(Budget, AnAmountThatCanNeverFitIsInvalid) {
  EXPECT_THAT([] { Budget(100, 1, "bytes", "--flag").reserve(0, 101); },
              ThrowsMessage<InvalidArgument>(HasSubstr("needs 101 bytes")));
}

TEST(Budget, EveryTenantHasAGuaranteedShare) {
  const Budget budget(120, 3, "bytes", "--flag");
  const Reservation first = budget.reserve(0, 80);
  EXPECT_THROW(budget.reserve(0, 1), Overloaded);
  const Reservation second = budget.reserve(1, 20), third = budget.reserve(2, 20);
  EXPECT_THROW(budget.reserve(1, 1), Overloaded);
  EXPECT_EQ(budget.get_used_amount(), 120);
}

TEST(Budget, LargeReservationsLeaveSpaceForSmallOnes) {
  constexpr int64_t kMebibyte = 1 << 20;
  const Budget budget(8 * kMebibyte, 1, "bytes", "--flag");
  const Reservation large = budget.reserve(0, 7 * kMebibyte);
  EXPECT_THROW(budget.reserve(0, Budget::kSmallAmount + 1), Overloaded);
  EXPECT_EQ(budget.reserve(0, Budget::kSmallAmount).amount(), Budget::kSmallAmount);
}

}  // namespace
}  // namespace treadle
