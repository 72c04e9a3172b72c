#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cstring>
#include <limits>
#include <random>
#include <span>
#include <vector>

namespace treadle::cpu {

inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

/// Runs a test on each SIMD target that was compiled and that this machine has.
class TargetTest : public testing::TestWithParam<int64_t> {
 protected:
  TargetTest() { hwy::SetSupportedTargetsForTest(GetParam()); }
  ~TargetTest() override { hwy::SetSupportedTargetsForTest(0); }

  std::vector<float> normal(size_t count, float deviation = 1) {
    std::normal_distribution<float> distribution(0, deviation);
    std::vector<float> values(count);
    for (float& value : values) value = distribution(random_);
    return values;
  }

  std::mt19937 random_{1};
};

#define TREADLE_ON_EVERY_TARGET(Suite)                                                             \
  INSTANTIATE_TEST_SUITE_P(Targets, Suite, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), \
                           [](const auto& info) { return hwy::TargetName(info.param); })

inline bool same_bits(std::span<const float> a, std::span<const float> b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size_bytes()) ==
                                     0;  // NOLINT(bugprone-suspicious-memory-comparison)
}

}  // namespace treadle::cpu
