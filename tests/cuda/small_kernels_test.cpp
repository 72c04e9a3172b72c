// The router and the joins against double-precision loops, at the widths of real models.

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <random>

#include "backend/cuda/backend.h"
#include "backend/cuda/kernels/pointwise.h"
#include "backend/cuda/kernels/routing.h"
#include "cuda/device_arrays.h"

namespace treadle::cuda {
namespace {

constexpr float kEpsilon = 0.25F;

class CudaSmallKernels : public testing::Test {
 protected:
  void SetUp() override {
    if (const auto reason = why_unavailable()) GTEST_SKIP() << *reason;
  }

  /// Rows of `width` values that BF16 can hold, padded with zeros to whole slabs.
  std::vector<float> random_rows(int rows, int width) {
    const size_t stride = round_up(width, kSlabColumns);
    std::vector<float> values(rows * stride);
    std::normal_distribution<float> normal;
    for (size_t i = 0; i < values.size(); ++i) {
      if (i % stride < size_t(width)) values[i] = float(Bf16::from(normal(random_)));
    }
    return values;
  }

  static DeviceArray<Bf16> upload_bf16(const std::vector<float>& values) {
    std::vector<Bf16> rounded(values.size());
    std::ranges::transform(values, rounded.begin(), Bf16::from);
    return upload(rounded);
  }

  /// Which of the two branches and their sum have a norm.
  void check_join(int width, int branches, std::array<bool, 3> norms);
  void check_router(int width, int rows);

  Queue queue_;

 private:
  std::mt19937 random_{11};  // NOLINT(bugprone-random-generator-seed)
};

void normalize(std::vector<double>& values, const std::vector<float>& weight, int width) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  for (int i = 0; i < width; ++i) values[i] *= weight[i] / std::sqrt(squares / width + kEpsilon);
}

void CudaSmallKernels::check_join(int width, int branches, std::array<bool, 3> norms) {
  SCOPED_TRACE(fmt::format("{} branches of width {}", branches, width));
  constexpr int kTokens = 4;
  constexpr float kScale = 0.75F;
  const int stride = round_up(width, kSlabColumns);
  const size_t size = size_t{kTokens} * stride;
  const std::vector<float> before = random_rows(kTokens, width);
  const std::array rows{random_rows(kTokens, width), random_rows(kTokens, width)};
  const std::array weights{random_rows(1, width), random_rows(1, width), random_rows(1, width),
                           random_rows(1, width)};
  const std::array device_rows{upload_bf16(rows[0]), upload_bf16(rows[1])};
  const std::array device_weights{upload(weights[0]), upload(weights[1]), upload(weights[2]),
                                  upload(weights[3])};
  const auto stream = upload(before);
  const auto squares = upload(std::vector<float>(size / kTileRows, NAN));
  const auto weighted = upload_bf16(std::vector<float>(size, NAN));
  const auto norm = [&](int i) {
    return DeviceNorm{norms[i] ? device_weights[i].get() : nullptr, kEpsilon};
  };
  JoinParams params{
      .norm = norm(2),
      .scale = kScale,
      .width = width,
      .residual = {stream.get(), squares.get(), Panel::row_major(weighted.get(), stride),
                   device_weights[3].get(), stride}};
  for (int i = 0; i < branches; ++i) params.branches[i] = {device_rows[i].get(), norm(i)};
  run_join(queue_, kTokens, params);

  const std::vector<float> found = download(stream.get(), size);
  const std::vector<Bf16> found_weighted = download(weighted.get(), size);
  std::vector<float> found_squares = download(squares.get(), size / kTileRows);
  for (int first = 0; first < kTokens * stride; first += stride) {
    std::vector<double> sum(stride);
    for (int i = 0; i < branches; ++i) {
      std::vector<double> branch(&rows[i][first], &rows[i][first] + stride);
      if (norms[i]) normalize(branch, weights[i], width);
      std::ranges::transform(sum, branch, sum.begin(), std::plus());
    }
    if (norms[2]) normalize(sum, weights[2], width);
    for (int column = 0, at = first; column < stride; ++column, ++at) {
      ASSERT_NEAR(found[at], (before[at] + sum[column]) * kScale, 1e-4) << "element " << at;
      ASSERT_EQ(found_weighted[at].bits, Bf16::from(found[at] * weights[3][column]).bits) << at;
      found_squares[at / kTileRows] -= found[at] * found[at];
    }
  }
  for (const float left : found_squares) ASSERT_NEAR(left, 0, 1e-3);
}

TEST_F(CudaSmallKernels, JoinsAreRight) {
  for (const int width : {32, 1056, 5376, 7200}) {
    check_join(width, 1, {false, false, true});
    check_join(width, 1, {true, false, false});
    check_join(width, 2, {true, true, true});
    check_join(width, 2, {false, true, true});
  }
}

void CudaSmallKernels::check_router(int width, int rows) {
  constexpr int kDistinctTokens = 5;
  const int stride = round_up(width, kSlabColumns);
  const std::vector<float> weights = random_rows(rows, width);
  const std::vector<float> inputs = random_rows(kDistinctTokens, width);
  PackedMatrix matrix{.tiles = round_up(rows, 64) / kTileRows, .slabs = stride / kSlabColumns};
  std::vector<std::byte> packed(matrix.bytes_each());
  matrix.data = packed.data();
  std::vector<double> expected(size_t{kDistinctTokens} * rows);
  for (int i = 0; i < rows * stride; ++i) {
    *matrix.pair(i / stride, i % stride & ~1) |= uint32_t{Bf16::from(weights[i]).bits}
                                                 << i % 2 * 16;
    for (int token = 0; token < kDistinctTokens; ++token) {
      expected[token * rows + i / stride] +=
          double{weights[i]} * inputs[token * stride + i % stride];
    }
  }
  const auto device_matrix = upload(packed);
  matrix.data = device_matrix.get();

  std::vector<float> first_found(expected.size(), NAN);
  for (const int tokens : {1, 4, 24, 2856}) {
    SCOPED_TRACE(fmt::format("{} tokens of width {}, {} experts", tokens, width, rows));
    std::vector<Bf16> staged(size_t(tokens) * stride);
    Panel input = Panel::of(staged.data(), tokens, stride);
    for (int i = 0; i < tokens * stride; ++i) {
      *input.at(i / stride, i % stride) = Bf16::from(inputs[i % (kDistinctTokens * stride)]);
    }
    const auto device_input = upload(staged);
    input.data = device_input.get();
    const size_t parts = size_t(tokens) * kRouterParts;
    const auto logits = upload(std::vector<float>(parts * rows, NAN));
    const auto factors = upload(std::vector<float>(tokens, NAN));
    const auto squares = upload(std::vector<float>(size_t(tokens) * 4, 15));
    run_router(queue_, {.routing = {.load = {tokens, rows, 1},
                                    .logit_count = rows,
                                    .logits = logits.get(),
                                    .factors = factors.get()},
                        .weights = matrix,
                        .input = input,
                        .norm = {squares.get(), 4, 1, 4}});
    for (const float factor : download(factors.get(), tokens)) ASSERT_NEAR(factor, 0.125, 1e-6);
    const std::vector<float> found = download(logits.get(), parts * rows);
    for (int i = 0; i < tokens * rows; ++i) {
      const int row = i % rows;
      float sum = 0;
      for (int part = i / rows * kRouterParts; part < (i / rows + 1) * kRouterParts; ++part) {
        sum += found[part * rows + row];
      }
      float& first = first_found[i % expected.size()];
      if (std::isnan(first)) first = sum;
      ASSERT_NEAR(sum, expected[i % expected.size()], 1e-3)
          << "token " << i / rows << ", row " << row;
      ASSERT_EQ(sum, first) << "token " << i / rows << ", row " << row;
    }
  }
}

TEST_F(CudaSmallKernels, TheRouterIsRightAndTheSameForAnyBatch) {
  check_router(2048, 257);
  check_router(3296, 41);
}

}  // namespace
}  // namespace treadle::cuda
