// Every product kernel against a double-precision loop, and against the others bit for bit.

#include "backend/cuda/kernels/linear.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>

#include "backend/cuda/backend.h"
#include "backend/cuda/lower/weights.h"
#include "cuda/device_arrays.h"
#include "format/random_tensors.h"
#include "format/tensor_views.h"

namespace treadle::cuda {
namespace {

Matrix random_matrix(int count, int rows, int columns, Matrix::Encoding encoding) {
  using enum TensorRequest::Content;
  const auto source = random_tensors({});
  const auto get = [&](std::vector<int64_t> shape, TensorRequest::Content content) {
    return source->get({"matrix", std::move(shape), Role::projection, columns, content});
  };
  if (encoding != Matrix::Encoding::mxfp4) {
    return {count, rows, columns, encoding, get({count, rows, columns}, floats)};
  }
  return {count,
          rows,
          columns,
          encoding,
          get({count, rows, columns / 32, 16}, mxfp4_values),
          get({count, rows, columns / 32}, mxfp4_scales)};
}

struct Coding {
  int bits;  ///< 0 for FP8.
  int group;
};

constexpr Coding kCodings[] = {{4, 32}, {4, 64}, {4, 16}, {5, 32}, {6, 16},
                               {8, 16}, {8, 64}, {0, 32}, {0, 64}};

template <class T>
Tensor random_tensor(DType dtype, std::vector<int64_t> shape, std::mt19937& random, auto draw) {
  const size_t width = shape.back();
  std::vector<T> values(shape[0] * shape[1] * width);
  for (T& value : values) value = static_cast<T>(draw(random()));
  return computed("tensor", dtype, std::move(shape),
                  [values = std::move(values), width](size_t first, std::span<std::byte> out) {
                    std::memcpy(out.data(), &values[first * width], out.size());
                  });
}

/// Scales are powers of two and offsets small multiples of them, so every weight is a BF16.
Matrix coded_matrix(int count, int rows, int columns, Coding coding) {
  std::mt19937 random(coding.bits + coding.group);  // NOLINT(bugprone-random-generator-seed)
  const auto bytes = [&](int per_row, auto draw) {
    return random_tensor<uint8_t>(DType::u8, {count, rows, per_row}, random, draw);
  };
  const int block = std::max(32, coding.group);
  Matrix matrix{.count = count, .rows = rows, .columns = columns, .block = block};
  matrix.scales = random_tensor<float>(DType::f32, {count, rows, columns / block}, random,
                                       [](auto bits) { return 1.0 / (64 << bits % 3); });
  if (coding.bits == 0) {
    matrix.encoding = Matrix::Encoding::fp8;
    matrix.values = bytes(columns, [](auto bits) { return bits % 127 | (bits >> 24 & 128); });
    return matrix;
  }
  const int groups = columns / coding.group;
  matrix.encoding = Matrix::Encoding::integers;
  matrix.values = bytes(columns, [&](auto bits) { return bits % (1 << coding.bits); });
  matrix.coding = {.bits = coding.bits,
                   .zero = (1 << (coding.bits - 1)) - 5,
                   .group = coding.group,
                   .multipliers = bytes(groups, [](auto bits) { return bits % 2 == 0 ? 1 : 255; }),
                   .offsets = matrix.scales,
                   .offset_multipliers = bytes(groups, [](auto bits) { return bits % 16 - 8; })};
  return matrix;
}

/// [count, rows, columns]
std::vector<float> decode(const Matrix& matrix) {
  std::vector<float> weights(size_t(matrix.count) * matrix.rows * matrix.columns);
  dequantize(matrix, 0, weights);
  return weights;
}

/// Inputs repeat after this many tokens, so that equal outputs must turn up in every tile.
constexpr int kDistinctTokens = 11;

class Product {
 public:
  explicit Product(const Matrix& matrix)
      : matrix_(matrix), decoded_(decode(matrix)), packed_(weights_.add(Linear{matrix}).weights) {
    weights_.load();
    std::mt19937 random(matrix.rows);  // NOLINT(bugprone-random-generator-seed)
    std::normal_distribution<float> normal;
    for (int i = 0; i < kDistinctTokens * matrix.columns; ++i)
      inputs_.push_back(Bf16::from(normal(random)));
  }

  const PackedMatrix& packed() const { return packed_; }

  /// Lays out this many columns of input, and points the panel at them.
  DeviceArray<Bf16> upload_input(Panel& panel, int tokens) const {
    std::vector<Bf16> host(size_t(tokens) * packed_.columns());
    panel.data = host.data();
    for (int token = 0; token < tokens; ++token) {
      for (int column = 0; column < matrix_.columns; ++column) {
        *panel.at(token, column) = inputs_[token % kDistinctTokens * matrix_.columns + column];
      }
    }
    auto array = upload(host);
    panel.data = array.get();
    return array;
  }

  /// The first time, checks an output against the loop. After that, against the first.
  testing::AssertionResult agrees(int matrix, int token, int row, float found, double rounding) {
    const size_t line = size_t(matrix) * matrix_.rows + row;
    float& first = first_outputs_[line * kDistinctTokens + token % kDistinctTokens];
    double expected = first;
    double tolerance = 0;
    if (std::isnan(first)) {
      first = found;
      expected = 0;
      for (int column = 0; column < matrix_.columns; ++column) {
        const double term = double(decoded_[line * matrix_.columns + column]) *
                            float(inputs_[token % kDistinctTokens * matrix_.columns + column]);
        expected += term;
        tolerance += std::abs(term) * 0x1p-20;
      }
      tolerance += std::abs(expected) * rounding;
    }
    if (std::abs(found - expected) <= tolerance) return testing::AssertionSuccess();
    return testing::AssertionFailure()
           << "matrix " << matrix << ", token " << token << ", row " << row << ": " << found
           << " is not within " << tolerance << " of " << expected;
  }

 private:
  Matrix matrix_;
  std::vector<float> decoded_;
  Weights weights_;
  PackedMatrix packed_;
  std::vector<Bf16> inputs_;
  std::vector<float> first_outputs_ =
      std::vector<float>(size_t(matrix_.count) * matrix_.rows * kDistinctTokens, NAN);
};

class CudaLinear : public testing::Test {
 protected:
  void SetUp() override {
    if (const auto reason = why_unavailable()) GTEST_SKIP() << *reason;
  }
  Queue queue_;
};

void check_products(Queue& queue, const Matrix& matrix) {
  Product product(matrix);
  const int stride = product.packed().rows();
  for (const int tokens : {1, 2, 4, 8, 16, 24, 48, 64, 136, 264, 904, 2504}) {
    if (tokens * matrix.rows > 8'000'000) continue;
    const LinearPlan plan = plan_linear(product.packed(), tokens, Berth::host, device_traits());
    SCOPED_TRACE(fmt::format("{} x {}, {} tokens: kernel {}, {} warps, tiles of {}", matrix.rows,
                             matrix.columns, tokens, index_of(plan.kernel), plan.warps,
                             plan.tile_tokens));
    Panel input = Panel::of(nullptr, tokens, product.packed().columns());
    const auto memory = product.upload_input(input, tokens);
    const auto scratch = make_device_array<Bf16>(size_t(tokens) * product.packed().columns());
    const auto output = upload(std::vector<float>(size_t(tokens) * stride, NAN));
    run_linear(queue, "", plan,
               {.weights = product.packed(),
                .input = input,
                .reordered_input = scratch.get(),
                .tokens = tokens,
                .floats = output.get()});
    const std::vector<float> found = download(output.get(), size_t(tokens) * stride);
    for (int token = 0; token < tokens; ++token) {
      for (int row = 0; row < matrix.rows; ++row) {
        ASSERT_TRUE(product.agrees(0, token, row, found[token * stride + row], 0));
      }
    }
  }
}

TEST_F(CudaLinear, DenseProductsAreRightAndTheSameForAnyBatch) {
  for (const auto& [rows, columns] : {std::pair{37, 32}, {2890, 1184}, {9001, 96}}) {
    check_products(queue_, random_matrix(1, rows, columns, Matrix::Encoding::dense));
  }
}

TEST_F(CudaLinear, QuantisedProductsAreRightAndTheSameForAnyBatch) {
  for (const Coding& coding : kCodings) {
    SCOPED_TRACE(fmt::format("{} bits, groups of {}", coding.bits, coding.group));
    check_products(queue_, coded_matrix(1, 2890, coding.group == 64 ? 1216 : 1184, coding));
  }
}

TEST_F(CudaLinear, InputsMayBeInAnotherOrder) {
  Matrix matrix = coded_matrix(1, 130, 608, {4, 32});
  for (int column = 0; column < matrix.columns; ++column) {
    matrix.input_order.push_back(column * 37 % matrix.columns);
  }
  check_products(queue_, matrix);
}

TEST_F(CudaLinear, ATableKeepsItsColumnsInOrder) {
  Matrix matrix = coded_matrix(1, 16, 64, {4, 32});
  for (int column = 0; column < matrix.columns; ++column) matrix.input_order.push_back(column ^ 37);
  Weights weights;
  PackedMatrix table = weights.add_table(matrix);
  weights.load();
  std::vector<std::byte> bytes = download(table.data, table.bytes_each());
  table.data = bytes.data();
  const std::vector<float> expected = decode(matrix);
  for (int i = 0; i < std::ssize(expected); i += 2) {
    EXPECT_EQ(static_cast<uint16_t>(*table.pair(i / 64, i % 64)), Bf16::from(expected[i]).bits);
  }
}

TEST_F(CudaLinear, Fp8WeightsMayNotBeNan) {
  Matrix matrix = coded_matrix(1, 16, 64, {0, 32});
  matrix.values = map_bytes(matrix.values, [](uint8_t byte) { return byte < 250 ? byte : 255; });
  EXPECT_THROW(Product{matrix}, Error);
}

TEST_F(CudaLinear, APlainMxfp4MatrixIsWidened) {
  check_products(queue_, random_matrix(1, 130, 96, Matrix::Encoding::mxfp4));
}

constexpr int kExperts = 5;
constexpr int kRows = 1120;
constexpr int kColumns = 736;

void check_experts(Queue& queue, const Matrix& matrix) {
  Product product(matrix);
  const int stride = product.packed().rows();
  for (const int tokens : {1, 2, 8, 16, 104, 800, 4000}) {
    const ExpertLoad load{tokens, kExperts, 2};
    const int tile_tokens = expert_tile_tokens(load, device_traits());
    SCOPED_TRACE(fmt::format("{} tokens, in tiles of {}", tokens, tile_tokens));
    // Tiles of many sizes, with gaps after them that must stay as they are.
    const bool narrow = tokens <= kNarrowTokens;
    std::vector<TokenTile> tiles(most_expert_tiles(load, tile_tokens));
    for (int i = 0; i < std::ssize(tiles); ++i) {
      const int count = narrow ? tokens : tile_tokens - i * 29 % tile_tokens;
      tiles[i] = {i * 3 % kExperts, i * tile_tokens, count};
    }
    const int columns = tiles.size() * tile_tokens;
    Panel input = narrow ? Panel::of(nullptr, tokens, product.packed().columns())
                         : Panel::wide(nullptr, columns);
    const auto memory = product.upload_input(input, columns);
    const auto output = upload(std::vector<Bf16>(size_t(columns) * stride, Bf16::from(NAN)));
    const auto tile_count = upload(std::vector<int>{static_cast<int>(tiles.size())});
    tiles.resize(std::max<size_t>(tiles.size(), kTilesReadAtOnce));
    const auto device_tiles = upload(tiles);
    run_linear(queue, "", plan_experts(product.packed(), load, Berth::guest, device_traits()),
               {.weights = product.packed(),
                .input = input,
                .routing = {.tiles = device_tiles.get(), .tile_count = tile_count.get()},
                .awaits_tiles = tokens % 16 == 8,
                .epilogue = Epilogue::store_bf16,
                .panel = Panel::row_major(output.get(), stride)});
    const std::vector<Bf16> found = download(output.get(), size_t(columns) * stride);
    for (int column = 0; column < columns; ++column) {
      const TokenTile& tile = tiles[column / tile_tokens];
      for (int row = 0; row < kRows; ++row) {
        const float value(found[column * stride + row]);
        if (column - tile.first < tile.count) {
          ASSERT_TRUE(product.agrees(tile.matrix, column, row, value, 0x1p-8));
        } else {
          ASSERT_TRUE(std::isnan(value)) << "column " << column << " is in no tile";
        }
      }
    }
  }
}

TEST_F(CudaLinear, Mxfp4ExpertsAreRightAndTheSameForAnyLoad) {
  check_experts(queue_, random_matrix(kExperts, kRows, kColumns, Matrix::Encoding::mxfp4));
}

TEST_F(CudaLinear, TransposedExpertsAreRightAndTheSameForAnyLoad) {
  check_experts(queue_, random_matrix(kExperts, kRows, kColumns, Matrix::Encoding::transposed));
}

TEST_F(CudaLinear, QuantisedExpertsAreRightAndTheSameForAnyLoad) {
  for (const Coding coding : {Coding{4, 32}, {6, 16}, {8, 16}, {0, 32}}) {
    SCOPED_TRACE(fmt::format("{} bits", coding.bits));
    check_experts(queue_, coded_matrix(kExperts, kRows, kColumns, coding));
  }
}

}  // namespace
}  // namespace treadle::cuda
