#include "model/matrix.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/integers.h"
#include "model/matrix_steps.h"

namespace treadle {
namespace {

using Encoding = Matrix::Encoding;

constexpr int kMxfp4Block = 32;

void expect(const Matrix& matrix, const std::optional<Tensor>& tensor, int per_row, bool floats) {
  if (!tensor) fail("matrix {}: its values need scales", matrix.values.name);
  if (!tensor->data) fail("tensor {} has no data", tensor->name);
  if (floats == (tensor->dtype == DType::u8)) {
    fail("tensor {}: expected {}", tensor->name, floats ? "floating-point values" : "bytes");
  }
  const size_t elements = size_t{1} * matrix.count * matrix.rows * per_row;
  if (tensor->element_count() != elements) {
    fail("tensor {}: expected {} elements, found shape {}", tensor->name, elements, tensor->shape);
  }
}

void validate_coding(const Matrix& matrix) {
  const IntegerCoding& coding = matrix.coding;
  const std::string& name = matrix.values.name;
  if (coding.bits < 4 || coding.bits == 7 || coding.bits > 8) {
    fail("matrix {}: expected 4, 5, 6 or 8 bits, found {}", name, coding.bits);
  }
  if (coding.group < 1 || coding.group % 16 != 0 || matrix.block % coding.group != 0 ||
      matrix.columns % coding.group != 0) {
    fail("matrix {}: expected groups of a multiple of 16 that divides its {} columns, found {}",
         name, matrix.columns, coding.group);
  }
  const int groups = matrix.columns / coding.group;
  if (coding.multipliers) expect(matrix, coding.multipliers, groups, false);
  if (coding.offset_multipliers) expect(matrix, coding.offset_multipliers, groups, false);
  if (coding.offsets || coding.offset_multipliers) {
    expect(matrix, coding.offsets, ceil_div(matrix.columns, matrix.block), true);
  }
}

/// Some rows of a tensor that has `per_row` elements to a row, or `absent` in every place.
class Rows {
 public:
  Rows(size_t first, size_t count) : first_(first), count_(count) {}

  template <class Byte>
  std::vector<Byte> bytes(const std::optional<Tensor>& tensor, size_t per_row) const {
    std::vector<Byte> out(count_ * per_row, 1);
    if (tensor) tensor->data->read(first_ * per_row, std::as_writable_bytes(std::span(out)));
    return out;
  }

  std::vector<float> floats(const std::optional<Tensor>& tensor, size_t per_row) const {
    std::vector<float> out(count_ * per_row);
    if (tensor) tensor->read_floats(first_ * per_row, out);
    return out;
  }

 private:
  size_t first_;
  size_t count_;
};

void from_transposed(const Matrix& matrix, size_t first, std::span<float> out) {
  const size_t rows = matrix.rows, columns = matrix.columns;
  while (!out.empty()) {
    std::vector<float> run(std::min(out.size() / columns, rows - first % rows));
    for (size_t column = 0; column < columns; ++column) {
      matrix.values.read_floats((first / rows * columns + column) * rows + first % rows, run);
      for (size_t row = 0; row < run.size(); ++row) out[row * columns + column] = run[row];
    }
    first += run.size();
    out = out.subspan(run.size() * columns);
  }
}

void from_mxfp4(const Matrix& matrix, const Rows& rows, std::span<float> out) {
  constexpr std::array<float, 8> kMagnitudes{0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
  const auto values = rows.bytes<uint8_t>(matrix.values, matrix.columns / 2);
  const auto scales = rows.bytes<uint8_t>(matrix.scales, matrix.columns / kMxfp4Block);
  for (size_t i = 0; i < out.size(); ++i) {
    const int code = values[i / 2] >> i % 2 * 4;
    const float magnitude = std::ldexp(kMagnitudes[code & 7], scales[i / kMxfp4Block] - 127);
    out[i] = (code & 8) != 0 ? -magnitude : magnitude;
  }
}

float from_e4m3(uint8_t byte) {
  if ((byte & 0x7f) == 0x7f) return std::numeric_limits<float>::quiet_NaN();
  const int exponent = byte >> 3 & 15, fraction = byte & 7;
  const int units = exponent == 0 ? fraction : (8 + fraction) << (exponent - 1);
  return static_cast<float>((byte & 0x80) != 0 ? -units : units) / 512;
}

void from_fp8(const Matrix& matrix, const Rows& rows, std::span<float> out) {
  const size_t columns = matrix.columns, blocks = ceil_div(matrix.columns, matrix.block);
  const auto values = rows.bytes<uint8_t>(matrix.values, columns);
  const std::vector<float> scales = rows.floats(matrix.scales, blocks);
  for (size_t start = 0; start < out.size(); start += columns) {
    const float* row_scales = &scales[start / columns * blocks];
    for (int column = 0; column < matrix.columns; ++column) {
      out[start + column] = from_e4m3(values[start + column]) * row_scales[column / matrix.block];
    }
  }
}

void from_integers(const Matrix& matrix, size_t first, std::span<float> out) {
  const size_t group_size = matrix.coding.group, rows = out.size() / matrix.columns;
  const auto values = Rows(first, rows).bytes<uint8_t>(matrix.values, matrix.columns);
  for (size_t i = 0; const auto [step, offset] : group_steps(matrix, first, rows)) {
    for (const size_t end = i + group_size; i < end; ++i) {
      out[i] = static_cast<float>(step * (values[i] - matrix.coding.zero) - offset);
    }
  }
}

}  // namespace

std::vector<GroupStep> group_steps(const Matrix& matrix, size_t first_row, size_t rows) {
  const IntegerCoding& coding = matrix.coding;
  const Rows wanted(first_row, rows);
  const size_t groups = matrix.columns / coding.group;
  const size_t blocks = ceil_div(matrix.columns, matrix.block);
  const auto multipliers = wanted.bytes<int8_t>(coding.multipliers, groups);
  const auto offset_multipliers = wanted.bytes<int8_t>(coding.offset_multipliers, groups);
  const std::vector<float> scales = wanted.floats(matrix.scales, blocks);
  const std::vector<float> offsets = wanted.floats(coding.offsets, blocks);
  std::vector<GroupStep> steps(multipliers.size());
  for (size_t group = 0; group < steps.size(); ++group) {
    const size_t block = group / groups * blocks + group % groups * coding.group / matrix.block;
    steps[group] = {double{scales[block]} * multipliers[group],
                    double{offsets[block]} * offset_multipliers[group]};
  }
  return steps;
}

void validate(const Matrix& matrix) {
  if (matrix.encoding == Encoding::mxfp4) {
    expect(matrix, matrix.values, matrix.columns / 2, false);
    return expect(matrix, matrix.scales, matrix.columns / kMxfp4Block, false);
  }
  const bool scaled = matrix.encoding == Encoding::fp8 || matrix.encoding == Encoding::integers;
  expect(matrix, matrix.values, matrix.columns, !scaled);
  if (!scaled) return;
  if (matrix.block < 1 || (matrix.block % 32 != 0 && matrix.block != matrix.columns)) {
    fail("matrix {}: expected a scale for each row or each multiple of 32 columns, found {}",
         matrix.values.name, matrix.block);
  }
  expect(matrix, matrix.scales, ceil_div(matrix.columns, matrix.block), true);
  if (matrix.encoding == Encoding::integers) validate_coding(matrix);
}

int64_t packed_bytes(const Matrix& matrix) {
  const IntegerCoding& coding = matrix.coding;
  size_t bytes = matrix.values.byte_count();
  if (matrix.encoding == Encoding::integers) bytes = bytes / 8 * coding.bits;
  for (const auto* part :
       {&matrix.scales, &coding.multipliers, &coding.offsets, &coding.offset_multipliers}) {
    if (*part) bytes += (*part)->byte_count();
  }
  return static_cast<int64_t>(bytes);
}

void dequantize(const Matrix& matrix, int64_t first, std::span<float> out) {
  const size_t columns = matrix.columns;
  const Rows rows(first, out.size() / columns);
  switch (matrix.encoding) {
    case Encoding::dense:
      matrix.values.read_floats(first * columns, out);
      break;
    case Encoding::transposed:
      from_transposed(matrix, first, out);
      break;
    case Encoding::mxfp4:
      from_mxfp4(matrix, rows, out);
      break;
    case Encoding::fp8:
      from_fp8(matrix, rows, out);
      break;
    case Encoding::integers:
      from_integers(matrix, first, out);
      break;
  }
  if (matrix.input_order.empty()) return;
  std::vector<float> stored(columns);
  for (size_t start = 0; start < out.size(); start += columns) {
    std::ranges::copy(out.subspan(start, columns), stored.begin());
    for (size_t c = 0; c < columns; ++c) out[start + matrix.input_order[c]] = stored[c];
  }
}

}  // namespace treadle
