#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/cpu/packer.h"
#include "cpu/plain_bf16.h"
#include "cpu/targets.h"
#include "treadle/types.h"

namespace treadle::cpu {
namespace {

using Encoding = Matrix::Encoding;

struct Bytes final : TensorData {
  std::vector<std::byte> bytes;

  void read(size_t offset, std::span<std::byte> out) const override {
    std::copy_n(&bytes.at(offset), out.size(), out.begin());
  }
};

template <class T>
Tensor tensor_of(DType dtype, const std::vector<T>& values) {
  const auto data = std::make_shared<Bytes>();
  const auto bytes = std::as_bytes(std::span(values));
  data->bytes.assign(bytes.begin(), bytes.end());
  return {"tensor", dtype, {std::ssize(values)}, data};
}

struct Storage {
  DType dtype;
  Encoding encoding;
  int bits = 0;
  int zero = 0;
  int block = 0;  ///< Zero is a whole row.
  int group = 0;  ///< If not zero, there are multipliers.
  bool offsets = false;
  bool reordered = false;
};

constexpr Storage kMxfp4{DType::u8, Encoding::mxfp4};
constexpr Storage kQ4K{DType::f16, Encoding::integers, 4, 0, 256, 32, true};
constexpr Storage kQ6K{DType::f16, Encoding::integers, 6, 32, 256, 16};
constexpr Storage kReordered{DType::bf16, Encoding::integers, 4, 8, 128, 0, true, true};
constexpr Storage kStorages[] = {{DType::bf16, Encoding::dense},
                                 {DType::f16, Encoding::dense},
                                 {DType::f32, Encoding::dense},
                                 {DType::bf16, Encoding::transposed},
                                 {DType::f16, Encoding::transposed},
                                 {DType::f32, Encoding::transposed},
                                 {DType::bf16, Encoding::fp8, 8, 0, 128},
                                 {DType::f32, Encoding::fp8, 8},
                                 {DType::f16, Encoding::integers, 8, 128, 32},
                                 {DType::f32, Encoding::integers, 8, 100},
                                 {DType::f16, Encoding::integers, 5, 16, 32},
                                 {DType::f16, Encoding::integers, 5, 0, 96, 32, true},
                                 {DType::f16, Encoding::integers, 4, 3, 64, 16, true},
                                 kQ4K,
                                 kQ6K,
                                 kReordered,
                                 kMxfp4};
/// A stack as a checkpoint has it, and the values that it stands for.
struct Weights {
  Linear linear;
  std::vector<float> values;  ///< [count, rows, columns]
  std::vector<float> bias;
};

/// A sum, and how far the kernels may be from it.
struct Expected {
  double value = 0;
  double tolerance = 0;
};

Expected dot(const Weights& weights, int matrix, int row, const float* inputs,
             bool precise = true) {
  const Matrix& shape = weights.linear.weight;
  const size_t output = matrix * shape.rows + row;
  double sum = weights.bias[output], size = std::abs(sum), rounding = 0;
  for (int first = 0; first < shape.columns; first += kGroupDepth) {
    double peak = 0, squares = 0;
    for (int column = first; column < first + kGroupDepth; ++column) {
      const int k = shape.input_order.empty() ? column : shape.input_order[column];
      const double weight = weights.values[output * shape.columns + k];
      sum += weight * inputs[k];
      size += std::abs(weight * inputs[k]);
      peak = std::max<double>(peak, std::abs(inputs[k]));
      squares += weight * weight;
    }
    // An input that becomes an integer moves evenly within a step.
    const double step = precise ? peak * 0x1p-14 : peak / 127;
    if (shape.encoding == Encoding::mxfp4 || shape.encoding == Encoding::integers) {
      rounding += squares * step * step / 12;
    }
  }
  return {sum, 0x1p-21 * size + 6 * std::sqrt(rounding)};
}

class Matmuls : public TargetTest {
 protected:
  Weights make(Storage storage, int count, int rows, int columns) {
    Weights weights{.bias = normal(count * rows)};
    weights.linear = {{count, rows, columns, storage.encoding},
                      tensor_of(DType::f32, weights.bias)};
    weights.values = normal(count * rows * columns, 0.2f);
    if (storage.encoding == Encoding::mxfp4) {
      store_mxfp4(weights);
    } else if (storage.bits > 0) {
      store_scaled(weights, storage);
    } else if (storage.dtype == DType::bf16) {
      store(weights, storage.dtype, Bf16::from);
    } else if (storage.dtype == DType::f16) {
      store(weights, storage.dtype, [](float value) { return static_cast<_Float16>(value); });
    } else {
      store(weights, storage.dtype, [](float value) { return value; });
    }
    return weights;
  }

  static void store(Weights& weights, DType dtype, const auto& narrow) {
    Matrix& matrix = weights.linear.weight;
    const size_t rows = matrix.rows, columns = matrix.columns;
    std::vector<decltype(narrow(0.0f))> stored(weights.values.size());
    for (size_t i = 0; i < stored.size(); ++i) {
      const size_t turned = i - i % (rows * columns) + i % columns * rows + i / columns % rows;
      auto& element = stored[matrix.encoding == Encoding::transposed ? turned : i];
      element = narrow(weights.values[i]);
      weights.values[i] = static_cast<float>(element);
    }
    matrix.values = tensor_of(dtype, stored);
  }

  Tensor random_bytes(size_t count, int least, int most) {
    std::vector<uint8_t> bytes(count);
    for (uint8_t& byte : bytes) byte = least + random_() % (most - least + 1);
    return tensor_of(DType::u8, bytes);
  }

  Tensor random_floats(DType dtype, size_t count, float deviation) {
    const std::vector<float> values = normal(count, deviation);
    if (dtype == DType::f32) return tensor_of(dtype, values);
    std::vector<uint16_t> narrow(count);
    std::ranges::transform(values, narrow.begin(), [&](float value) {
      return dtype == DType::bf16 ? Bf16::from(value).bits
                                  : std::bit_cast<uint16_t>(static_cast<_Float16>(value));
    });
    return tensor_of(dtype, narrow);
  }

  /// Every value is `value` if that is not negative.
  void store_scaled(Weights& weights, Storage storage, int value = -1) {
    Matrix& matrix = weights.linear.weight;
    const size_t rows = matrix.count * matrix.rows;
    std::vector<uint8_t> values(weights.values.size());
    for (uint8_t& byte : values) {
      byte = value >= 0 ? value : random_() % (1 << storage.bits);
      if (storage.encoding != Encoding::fp8) continue;
      // As in a checkpoint, most are in the top octaves, so that no one product dominates a sum.
      if (random_() % 4 != 0) byte |= 0x60;
      if (byte % 128 == 127) byte = 0;  // NaN
    }
    matrix.values = tensor_of(DType::u8, values);
    matrix.block = storage.block > 0 ? storage.block : matrix.columns;
    const size_t blocks = rows * ceil_div(matrix.columns, matrix.block);
    const float scale = (storage.group > 0 ? 0.02f : 0.5f) / (1 << storage.bits);
    matrix.scales = random_floats(storage.dtype, blocks, scale);
    matrix.coding = {storage.bits, storage.zero, storage.group > 0 ? storage.group : 32};
    const size_t groups = values.size() / matrix.coding.group;
    if (storage.group > 0) matrix.coding.multipliers = random_bytes(groups, -63, 63);
    if (storage.offsets) matrix.coding.offsets = random_floats(storage.dtype, blocks, 8 * scale);
    if (storage.offsets && storage.group > 0) {
      matrix.coding.offset_multipliers = random_bytes(groups, -63, 63);
    }
    if (storage.reordered && matrix.count == 1) {
      matrix.input_order.resize(matrix.columns);
      std::iota(matrix.input_order.begin(), matrix.input_order.end(), 0);
      std::ranges::shuffle(matrix.input_order, random_);
    }
    dequantize(matrix, 0, weights.values);
  }

  /// Every code is `code` if that is not negative.
  void store_mxfp4(Weights& weights, int code = -1) {
    constexpr float kSizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    std::vector<uint8_t> pairs(weights.values.size() / 2), scales(pairs.size() / 16);
    for (uint8_t& scale : scales) scale = 120 + random_() % 5;
    for (size_t i = 0; i < weights.values.size(); ++i) {
      const unsigned nibble = code >= 0 ? code : random_() % 16;
      pairs[i / 2] |= nibble << (i % 2 * 4);
      weights.values[i] =
          std::ldexp(kSizes[nibble % 8] * (nibble < 8 ? 1 : -1), scales[i / 32] - 127);
    }
    weights.linear.weight.values = tensor_of(DType::u8, pairs);
    weights.linear.weight.scales = tensor_of(DType::u8, scales);
  }

  PackedMatrix pack(const Weights& weights, Packer::Rows order = Packer::Rows::in_order) {
    PackedMatrix packed = packer_.add({weights.linear}, order);
    packer_.read(pool_);
    return packed;
  }

  /// Fills in the inputs and outputs. The outputs begin as `initial`, and none beyond may change.
  std::vector<float> run(Matmul matmul, std::span<const float> inputs, ThreadPool& pool,
                         float initial = kNan) {
    std::vector<const float*> rows;
    for (size_t i = 0; i < inputs.size(); i += matmul.weights->depth) rows.push_back(&inputs[i]);
    const int width = matmul.weights->width() / (matmul.epilogue == Epilogue::gate ? 2 : 1);
    std::vector<float> outputs(rows.size() * width, initial);
    outputs.push_back(7);
    matmul.inputs = rows;
    matmul.outputs = outputs.data();
    multiply(matmul, workspace_, pool);
    EXPECT_EQ(outputs.back(), 7);
    outputs.pop_back();
    return outputs;
  }

  void check(const Weights& weights, const std::vector<float>& inputs, const std::vector<int>& ends,
             Epilogue epilogue = Epilogue::store) {
    const PackedMatrix packed = pack(weights);
    const float base = epilogue == Epilogue::add ? 0.25f : 0;
    const auto outputs = run({&packed, {}, ends, {}, epilogue}, inputs, pool_, base ? base : kNan);
    for (int token = 0; token < ends.back(); ++token) {
      const int matrix = std::ranges::upper_bound(ends, token) - ends.begin();
      for (int row = 0; row < packed.width(); ++row) {
        const Expected expected =
            row < weights.linear.weight.rows
                ? dot(weights, matrix, row, &inputs[token * packed.depth], workspace_.precise)
                : Expected{};
        ASSERT_NEAR(outputs[token * packed.width() + row], base + expected.value,
                    expected.tolerance)
            << "token " << token << " of " << ends.back() << ", row " << row << ", format "
            << static_cast<int>(packed.sections[0].layout.format) << ", depth " << packed.depth;
      }
    }
  }

  ThreadPool pool_{3};
  Packer packer_;
  MatmulWorkspace workspace_{.precise = true, .bf16_kernel = nullptr};
};
TREADLE_ON_EVERY_TARGET(Matmuls);

TEST_P(Matmuls, MatchDoublePrecisionAtEveryTileSize) {
  for (const Storage storage : kStorages) {
    for (const auto& [rows, columns] : {std::pair{1, 32}, {37, 192}, {131, 416}, {20, 1120}}) {
      const Weights weights = make(storage, 1, rows, columns);
      for (const int tokens : {1, 2, 3, 4, 5, 6, 7, 8, 9, 17, 97}) {
        workspace_.precise = (tokens + rows) % 2 == 0;
        check(weights, normal(tokens * columns), {tokens});
      }
    }
  }
}

TEST_P(Matmuls, EachMatrixOfAStackTakesItsOwnTokens) {
  for (const Storage storage : kStorages) {
    check(make(storage, 6, 96, 224), normal(120 * 224), {0, 1, 1, 114, 120, 120}, Epilogue::add);
  }
}

TEST_P(Matmuls, EvenRowsGateOddRows) {
  constexpr int kRows = 192, kColumns = 64, kTokens = 11;
  const Gate gate{.alpha = 1.702f, .clamp = 2, .up_offset = 1};
  for (const Storage storage : kStorages) {
    const Weights weights = make(storage, 1, kRows, kColumns);
    const PackedMatrix packed = pack(weights, Packer::Rows::even_then_odd);
    const std::vector<float> inputs = normal(kTokens * kColumns);
    const auto outputs = run({&packed, {}, {}, {}, Epilogue::gate, gate}, inputs, pool_);
    for (int i = 0; i < kTokens * kRows; i += 2) {
      const Expected even = dot(weights, 0, i % kRows, &inputs[i / kRows * kColumns]);
      const Expected odd = dot(weights, 0, i % kRows + 1, &inputs[i / kRows * kColumns]);
      const double g = std::min(even.value, 2.0), u = std::clamp(odd.value, -2.0, 2.0);
      // Within the clamps, the slopes are below 4 and 2.
      ASSERT_NEAR(outputs[i / 2], g / (1 + std::exp(-gate.alpha * g)) * (u + 1),
                  4 * even.tolerance + 2 * odd.tolerance);
    }
  }
}

TEST_P(Matmuls, ATokenHasTheSameBitsInAnyBatchAndOnAnyThreads) {
  ThreadPool one(1), many(13);
  workspace_.precise = false;
  for (const Storage storage : kStorages) {
    PackedMatrix packed = pack(make(storage, 1, 300, 416));
    packed.sections[0].next = packed.sections.data();
    const std::vector<float> inputs = normal(200 * packed.depth);
    const std::vector<float> whole = run({&packed}, inputs, pool_);
    for (size_t first = 0, count = 1; first + count <= 200; first += count++) {
      const auto part = std::span(inputs).subspan(first * packed.depth, count * packed.depth);
      ASSERT_TRUE(
          same_bits(run({&packed}, part, count % 2 ? one : many),
                    std::span(whole).subspan(first * packed.width(), count * packed.width())))
          << count << " tokens";
    }
  }
}

TEST_P(Matmuls, TilesGiveTheBitsOfVectors) {
  if (integer_kernels().size() == 1 || GetParam() != HWY_AVX3_DL) GTEST_SKIP() << "no tiles here";
  for (const Storage storage : kStorages) {
    for (const int depth : {96, 288, 608, 736}) {
      const PackedMatrix packed = pack(make(storage, 5, 70, depth));
      const std::vector ends{17, 49, 94, 190, 321};
      const std::vector<float> inputs = normal(ends.back() * depth);
      workspace_.precise = depth == 608;
      workspace_.integer_kernel = &integer_kernels().front();
      const std::vector<float> on_tiles = run({&packed, {}, ends}, inputs, pool_);
      workspace_.integer_kernel = &integer_kernels().back();
      ASSERT_TRUE(same_bits(on_tiles, run({&packed, {}, ends}, inputs, pool_))) << depth;
    }
  }
}

TEST_P(Matmuls, Bf16InstructionsRoundTheInputsAndNothingElse) {
  ThreadPool one(1);
  workspace_.precise = false;
  for (const RoundedKernel* kernel : all_bf16_kernels()) {
    workspace_.bf16_kernel = kernel;
    const Weights weights = make(kStorages[0], 3, 131, 416);
    const PackedMatrix packed = pack(weights);
    const std::vector<float> inputs = normal(250 * packed.depth);
    std::vector<float> rounded = inputs;
    for (float& input : rounded) input = static_cast<float>(Bf16::from(input));
    check(weights, rounded, {33, 50, 250});

    const std::vector<float> whole = run({&packed}, rounded, pool_);
    for (size_t count = 1; count < 50; ++count) {
      const auto part = std::span(inputs).subspan(count * packed.depth, count * packed.depth);
      ASSERT_TRUE(
          same_bits(run({&packed}, part, one),
                    std::span(whole).subspan(count * packed.width(), count * packed.width())))
          << count << " tokens";
    }
  }
}

TEST_P(Matmuls, IntegerSumsHoldTheLargestAndSmallestInputs) {
  for (const int code : {7, 15}) {
    Weights weights = make(kMxfp4, 1, 32, 64);
    store_mxfp4(weights, code);
    for (const float input : {0.0f, 1e-42f, 1e-9f, 1.0f, -1e30f}) {
      for (const int tokens : {1, 6}) check(weights, std::vector(tokens * 64, input), {tokens});
    }
  }
}

TEST_P(Matmuls, IntegerSumsHoldTheLargestAndSmallestValues) {
  for (const int bits : {4, 5, 6, 8}) {
    const Storage storage{DType::f16, Encoding::integers, bits, 1 << (bits - 1), 32};
    Weights weights = make(storage, 1, 32, 64);
    for (const int value : {0, (1 << bits) - 1}) {
      store_scaled(weights, storage, value);
      for (const float input : {1.0f, -1.0f}) {
        for (const int tokens : {1, 6}) check(weights, std::vector(tokens * 64, input), {tokens});
      }
    }
  }
}

TEST_P(Matmuls, PartsMayDifferInEncoding) {
  constexpr int kColumns = 256, kTokens = 5;
  const Weights parts[] = {make(kQ4K, 1, 48, kColumns),       make(kQ4K, 1, 16, kColumns),
                           make(kReordered, 1, 32, kColumns), make(kReordered, 1, 32, kColumns),
                           make(kQ6K, 1, 64, kColumns),       make(kStorages[0], 1, 64, kColumns)};
  const PackedMatrix packed = packer_.add({parts[0].linear, parts[1].linear, parts[2].linear,
                                           parts[3].linear, parts[4].linear, parts[5].linear});
  packer_.read(pool_);
  const std::vector<float> inputs = normal(kTokens * kColumns);
  const std::vector<float> sums = run({&packed}, inputs, pool_);
  for (int token = 0, i = 0; token < kTokens; ++token) {
    for (const Weights& part : parts) {
      for (int row = 0; row < part.linear.weight.rows; ++row) {
        const Expected expected = dot(part, 0, row, &inputs[token * kColumns]);
        ASSERT_NEAR(sums[i++], expected.value, expected.tolerance);
      }
    }
  }

  const int half = packed.width() / 2;
  const auto gated = run({&packed, {}, {}, {}, Epilogue::gate, {1, 1e9, 0}}, inputs, pool_);
  for (int i = 0; i < kTokens * half; ++i) {
    const double gate = sums[i + i / half * half], up = sums[i + i / half * half + half];
    ASSERT_NEAR(gated[i], gate / (1 + std::exp(-gate)) * up, 1e-6 * std::abs(gate * up));
  }
  EXPECT_THROW(packer_.add({parts[0].linear, parts[4].linear}), Error);
}

TEST_P(Matmuls, PanelsAreNearTheStoredSize) {
  for (const Storage storage : kStorages) {
    if (storage.bits == 4 && storage.group == 16) continue;        // Kept as six bits.
    if (storage.block % 64 == 32 && storage.block > 32) continue;  // Its scales are repeated.
    const Weights weights = make(storage, 1, 32, 1024);
    EXPECT_LE(pack(weights).matrix_bytes(), 1.02 * packed_bytes(weights.linear.weight));
  }
}

TEST_P(Matmuls, ANanInputSpoilsItsOwnTokenAlone) {
  for (const Storage storage : kStorages) {
    const PackedMatrix packed = pack(make(storage, 1, 32, 64));
    std::vector<float> inputs = normal(3 * 64);
    inputs[64 + 41] = kNan;
    const std::vector<float> outputs = run({&packed}, inputs, pool_);
    for (int i = 0; i < 3 * 32; ++i) ASSERT_EQ(std::isnan(outputs[i]), i / 32 == 1);
  }
}

TEST_P(Matmuls, RowsComeBackAsEmbeddings) {
  for (const Storage storage : kStorages) {
    const Weights weights = make(storage, 1, 71, 96);
    const PackedMatrix packed = pack(weights);
    std::vector<float> rows(weights.values.size(), kNan);
    for (int row = 0; row < 71; ++row) unpack_row(packed, row, &rows[row * 96]);
    EXPECT_TRUE(rows == weights.values);
  }
}

}  // namespace
}  // namespace treadle::cpu
