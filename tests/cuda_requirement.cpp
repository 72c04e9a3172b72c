// Part of every test program that skips its CUDA cases where there is no GPU.

#include <gtest/gtest.h>

#include <cstdlib>
#include <string_view>

#include "backend/devices.h"

namespace treadle {
namespace {

TEST(CudaRequirement, IsMetIfTreadleRequireNamesIt) {
  const char* required = std::getenv("TREADLE_REQUIRE");
  if (required == nullptr || !std::string_view(required).contains("cuda")) {
    GTEST_SKIP() << "TREADLE_REQUIRE does not name cuda";
  }
  EXPECT_EQ(resolve_device(Device::cuda), Device::cuda);
}

}  // namespace
}  // namespace treadle
