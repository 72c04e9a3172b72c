#include "backend/mlx/weights.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "model/matrix_steps.h"

namespace treadle::mlx {
namespace {

using Encoding = Matrix::Encoding;

constexpr int kWordBits = 32;
constexpr int kMxfp4Group = 32;
constexpr int kSmallestGroup = 32;
constexpr int kLargestGroup = 128;
constexpr size_t kReadElements = 1 << 22;

mx::Shape with_columns(mx::Shape shape, int columns) {
  shape.back() = columns;
  return shape;
}

template <class T>
std::span<T> rows_of(mx::array& array, size_t first, size_t count) {
  const size_t row = array.shape(-1) * array.itemsize() / sizeof(T);
  return {array.data<T>() + first * row, count * row};
}

/// For a tensor that is stored just as the array holds it.
void copy_rows(const Tensor& tensor, mx::array& array, size_t first, size_t count) {
  const std::span out = rows_of<std::byte>(array, first, count);
  tensor.data->read(out.data() - array.data<std::byte>(), out);
}

/// MLX's integers are one stream of bits, lowest first.
void pack(std::span<const uint8_t> values, int bits, std::span<uint32_t> words) {
  uint64_t pending = 0;
  int held = 0;
  auto word = words.begin();
  for (const uint64_t value : values) {
    pending |= value << held;
    held += bits;
    if (held < kWordBits) continue;
    *word++ = static_cast<uint32_t>(pending);
    pending >>= kWordBits;
    held -= kWordBits;
  }
}

}  // namespace

mx::array Weights::multiply(const mx::array& x) const {
  const mx::array input = mx::astype(input_order ? mx::take(x, *input_order, 1) : x, input_type);
  return mx::astype(
      scales ? mx::quantized_matmul(input, values, *scales, biases, true, group, bits, mode)
             : mx::matmul(input, *transposed),
      mx::float32);
}

mx::array Weights::multiply(const mx::array& x, const mx::array& which, bool sorted) const {
  const mx::array input = mx::astype(x, input_type);
  return mx::astype(scales ? mx::gather_qmm(input, values, *scales, biases, std::nullopt, which,
                                            true, group, bits, mode, std::nullopt, sorted)
                           : mx::gather_mm(input, *transposed, std::nullopt, which, sorted),
                    mx::float32);
}

mx::array Weights::look_up(const mx::array& ids) const {
  const auto take = [&](const mx::array& table) { return mx::take(table, ids, 0); };
  mx::array rows = take(values);
  if (scales) {
    rows = mx::dequantize(rows, take(*scales), biases ? std::optional(take(*biases)) : std::nullopt,
                          group, bits, mode);
  }
  if (input_order) rows = mx::take(rows, mx::argsort(*input_order), 1);
  return mx::astype(rows, mx::float32);
}

int64_t Weights::bytes() const {
  return values.nbytes() + (scales ? scales->nbytes() : 0) + (biases ? biases->nbytes() : 0);
}

Weights Loader::add(const Matrix& matrix, Use use) {
  if (matrix.encoding == Encoding::fp8) {
    fail("tensor {}: the MLX back end cannot run FP8 weights", matrix.values.name);
  }
  mx::Shape shape{matrix.rows, matrix.columns};
  if (use == Use::stack) shape.insert(shape.begin(), matrix.count);
  // On the CPU, MLX gathers products only in float32.
  const bool wide = use == Use::exact_product || (use == Use::stack && !on_metal());
  Weights weights = matrix.encoding == Encoding::mxfp4 ? add_mxfp4(matrix, shape)
                    : matrix.encoding == Encoding::integers
                        ? add_integers(matrix, shape)
                        : add_floats(matrix, shape, wide ? mx::float32 : mx::bfloat16);
  if (weights.scales && !matrix.input_order.empty()) {
    weights.input_order = mx::array(matrix.input_order.begin(), {matrix.columns});
  }
  bytes_ += weights.bytes();
  return weights;
}

Weights Loader::add_floats(const Matrix& matrix, const mx::Shape& shape, mx::Dtype type) {
  mx::array values = allocate(shape, type);
  by_rows(matrix, [=](size_t first, size_t count) mutable {
    if (type == mx::float32) return dequantize(matrix, first, rows_of<float>(values, first, count));
    if (matrix.encoding == Encoding::dense && matrix.values.dtype == DType::bf16 &&
        matrix.input_order.empty()) {
      return copy_rows(matrix.values, values, first, count);
    }
    std::vector<float> floats(count * matrix.columns);
    dequantize(matrix, first, floats);
    std::ranges::transform(floats, rows_of<Bf16>(values, first, count).begin(), Bf16::from);
  });
  return {.values = values, .transposed = mx::swapaxes(values, -1, -2), .input_type = type};
}

Weights Loader::add_mxfp4(const Matrix& matrix, const mx::Shape& shape) {
  mx::array values = allocate(with_columns(shape, matrix.columns * 4 / kWordBits), mx::uint32);
  mx::array scales = allocate(with_columns(shape, matrix.columns / kMxfp4Group), mx::uint8);
  by_rows(matrix, [=](size_t first, size_t count) mutable {
    copy_rows(matrix.values, values, first, count);
    copy_rows(*matrix.scales, scales, first, count);
  });
  return {.values = values, .scales = scales, .bits = 4, .group = kMxfp4Group, .mode = "mxfp4"};
}

/// MLX's weight is scale * value + bias, in the type of the input. Only float32 holds the scales
/// and biases of the stored formats.
Weights Loader::add_integers(const Matrix& matrix, const mx::Shape& shape) {
  const int bits = matrix.coding.bits, group = std::gcd(matrix.coding.group, kLargestGroup);
  if (group < kSmallestGroup) {
    fail(
        "tensor {}: the MLX back end cannot run {}-bit weights in groups of {}, only in groups "
        "that are a multiple of {}",
        matrix.values.name, bits, matrix.coding.group, kSmallestGroup);
  }
  mx::array values = allocate(with_columns(shape, matrix.columns / kWordBits * bits), mx::uint32);
  mx::array scales = allocate(with_columns(shape, matrix.columns / group), mx::float32);
  mx::array biases = allocate(scales.shape(), mx::float32);
  by_rows(matrix, [=](size_t first, size_t count) mutable {
    std::vector<uint8_t> stored(count * matrix.columns);
    matrix.values.data->read(first * matrix.columns, std::as_writable_bytes(std::span(stored)));
    pack(stored, bits, rows_of<uint32_t>(values, first, count));

    const std::vector<GroupStep> groups = group_steps(matrix, first, count);
    const std::span steps = rows_of<float>(scales, first, count);
    const std::span starts = rows_of<float>(biases, first, count);
    for (size_t i = 0; i < steps.size(); ++i) {
      const auto [step, offset] = groups[i * group / matrix.coding.group];
      steps[i] = static_cast<float>(step);
      starts[i] = static_cast<float>(-step * matrix.coding.zero - offset);
    }
  });
  return {values, scales, biases, std::nullopt, bits, group, "affine", mx::float32};
}

mx::array Loader::add(const Tensor& tensor, mx::Shape shape) {
  mx::array values = allocate(std::move(shape), mx::float32);
  reads_.emplace_back(
      [=]() mutable { tensor.read_floats(0, {values.data<float>(), values.size()}); });
  bytes_ += static_cast<int64_t>(values.nbytes());
  return values;
}

void Loader::by_rows(const Matrix& matrix, const std::function<void(size_t, size_t)>& fill) {
  const size_t rows = size_t{1} * matrix.count * matrix.rows;
  const size_t run = std::max<size_t>(kReadElements / matrix.columns, 1);
  for (size_t first = 0; first < rows; first += run) {
    reads_.emplace_back([=] { fill(first, std::min(run, rows - first)); });
  }
}

void Loader::read(ThreadPool& pool) {
  pool.run(static_cast<int>(reads_.size()), [this](int index, int) { reads_[index](); });
  reads_.clear();
}

}  // namespace treadle::mlx
