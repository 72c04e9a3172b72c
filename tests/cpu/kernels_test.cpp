#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/cpu/kernels/routing.h"
#include "backend/cpu/kernels/vector_ops.h"
#include "backend/cpu/sampling/score_row.h"
#include "backend/cpu/sampling/tile.h"
#include "cpu/targets.h"

namespace treadle::cpu {
namespace {

using VectorOps = TargetTest;
TREADLE_ON_EVERY_TARGET(VectorOps);

TEST_P(VectorOps, RmsNorm) {
  for (const int count : {32, 96, 2880}) {
    std::vector<float> x = normal(count, 0.01f);
    const std::vector<float> before = x, weight = normal(count);
    rms_norm(x.data(), weight.data(), 1e-5f, x.data(), count);
    double squares = 0;
    for (const double value : before) squares += value * value;
    for (int i = 0; i < count; ++i) {
      const double expected = before[i] * weight[i] / std::sqrt(squares / count + 1e-5);
      ASSERT_NEAR(x[i], expected, 1e-6 * std::abs(expected));
    }
  }
}

TEST_P(VectorOps, RotateHeads) {
  for (const int size : {32, 96, 128}) {
    const int half = size / 2;
    std::vector<float> x = normal(4 * size);
    const std::vector<float> before = x, turn = normal(size, 0.5f);
    rotate_heads(x.data(), 3, size, turn.data());
    for (int i = 0; i < 3 * size; ++i) {
      const double cos = turn[i % half], sin = turn[half + i % half];
      const double other = i % size < half ? -before[i + half] : before[i - half];
      ASSERT_NEAR(x[i], before[i] * cos + other * sin, 1e-6);
    }
    EXPECT_TRUE(std::equal(x.begin() + 3 * size, x.end(), before.begin() + 3 * size));
  }
}

TEST_P(VectorOps, GatesStayFiniteFarFromZero) {
  const std::vector<float> gates = normal(256, 100), ups = normal(256);
  std::vector<float> out(256, kNan);
  apply_gate(gates.data(), ups.data(), {1, std::numeric_limits<float>::infinity(), 0}, out.data(),
             256);
  for (int i = 0; i < 256; ++i) {
    const double expected = gates[i] / (1 + std::exp(-double{gates[i]})) * ups[i];
    ASSERT_NEAR(out[i], expected, 1e-6 * std::abs(expected) + 1e-20);
  }
}

TEST_P(VectorOps, TheCubicTermMakesGelu) {
  const std::vector<float> gates = normal(256, 3), ups(256, 1);
  std::vector<float> out(256, kNan);
  apply_gate(gates.data(), ups.data(), {1.5957691f, 1e9, 0, 0.0713548f}, out.data(), 256);
  for (int i = 0; i < 256; ++i) {
    const double g = gates[i];
    ASSERT_NEAR(out[i], g / 2 * (1 + std::tanh(0.7978845608 * (g + 0.044715 * g * g * g))), 2e-6);
  }
}

TEST_P(VectorOps, SamplingWeighsATileFromAKeyUp) {
  for (const int count : {1, 37, sampling::kTile}) {
    const std::vector<float> scores = normal(count, 3);
    const float best = std::ranges::max(scores), least = scores[count / 2];
    const sampling::Weigher weigher{.reference = best};
    std::vector<float> weights(sampling::kTile, kNan);
    const auto [kept, kept_mass] =
        weigh_tile(scores, 0, weigher, sampling::make_key(least, count / 2), weights.data());
    double mass = 0, expected_kept_mass = 0;
    for (int i = 0; i < count; ++i) {
      const double weight = std::exp(double{scores[i]} - best),
                   expected = scores[i] >= least ? weight : 0;
      ASSERT_NEAR(weights[i], expected, 1e-5 * expected);
      mass += weight;
      expected_kept_mass += expected;
    }
    EXPECT_EQ(kept, std::ranges::count_if(scores, [&](float score) { return score >= least; }));
    EXPECT_NEAR(kept_mass, expected_kept_mass, 1e-5 * mass);
    const auto [found_best, found_mass] = summarise_tile(scores, weigher);
    EXPECT_EQ(found_best, best);
    EXPECT_NEAR(found_mass, mass, 1e-5 * mass);
  }
}

TEST_P(VectorOps, ThreadsThatShareARowOfScoresChangeNothing) {
  ThreadPool pool(5);
  for (const int count : {1, 4100, 50001}) {
    const std::vector<float> scores = normal(count, 3);
    const ScoreRow alone(scores, count, {}), shared(scores, count, {}, nullptr, &pool);
    EXPECT_EQ(shared.best(), alone.best());
    EXPECT_EQ(shared.total(), alone.total());
    for (uint64_t position = 0; position < 20; ++position) {
      EXPECT_EQ(shared.race({1, position}), alone.race({1, position}));
    }
  }
}

TEST(Routing, TakesTheLargestWithTiesToTheLowerExpert) {
  Route routes[3];
  choose_experts(std::vector<float>{1, 3, 2, 3, 2, -1}, routes);
  const double total = 2 + std::exp(-1.0);
  for (const auto& [rank, expert, power] : {std::tuple{0, 1, 0.0}, {1, 3, 0.0}, {2, 2, -1.0}}) {
    EXPECT_EQ(routes[rank].expert, expert);
    EXPECT_NEAR(routes[rank].weight, std::exp(power) / total, 1e-6);
  }
  choose_experts(std::vector(6, kNan), routes);
  for (int rank = 0; rank < 3; ++rank) EXPECT_EQ(routes[rank].expert, rank);
}

}  // namespace
}  // namespace treadle::cpu
