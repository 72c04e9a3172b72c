#include "backend/cuda/lower/packing.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "base/integers.h"
#include "format/tensor_views.h"
#include "model/matrix_steps.h"

namespace treadle::cuda {
namespace {

using enum Matrix::Encoding;

/// Columns that share a scale.
int group_size(const Matrix& matrix) {
  return matrix.encoding == fp8 ? matrix.block : matrix.coding.group;
}

struct Terms {
  Bf16 scale;
  Bf16 offset;
};

/// Of each of the matrix's own groups, for its codes.
std::vector<GroupStep> code_steps(const Matrix& matrix, Codes codes, size_t first, size_t rows) {
  if (matrix.encoding == fp8) {
    const size_t blocks = ceil_div(matrix.columns, matrix.block);
    std::vector<float> scales(rows * blocks);
    matrix.scales->read_floats(first * blocks, scales);
    std::vector<GroupStep> steps(scales.size());
    std::ranges::transform(scales, steps.begin(), [](float scale) { return GroupStep{scale}; });
    return steps;
  }
  // Codes are centred on zero, which keeps an offset small, and so its rounding error.
  const double centre = code_zero(matrix) - (codes == Codes::int4 ? 0.5 : 0) - matrix.coding.zero;
  std::vector<GroupStep> steps = group_steps(matrix, first, rows);
  for (GroupStep& group : steps) group.offset -= group.step * centre;
  return steps;
}

std::vector<Terms> stored_terms(const Matrix& matrix, Codes codes, size_t first, size_t rows) {
  const double scale_factor = std::ldexp(1, code_shift(codes) - kWeightShift);
  const double offset_factor = -std::ldexp(1, -kWeightShift);
  const std::vector<GroupStep> steps = code_steps(matrix, codes, first, rows);
  std::vector<Terms> terms(steps.size());
  std::ranges::transform(steps, terms.begin(), [&](const GroupStep& group) {
    if (!(std::abs(group.step) <= 0x1p30)) {
      fail("matrix {}: expected scales of at most 2^30, found {}", matrix.values.name, group.step);
    }
    return Terms{Bf16::from(static_cast<float>(group.step * scale_factor)),
                 Bf16::from(static_cast<float>(group.offset * offset_factor))};
  });
  return terms;
}

}  // namespace

PackedMatrix choose_packing(std::span<const Matrix> parts) {
  const Matrix& first = parts.front();
  const bool alike = std::ranges::all_of(parts, [&](const Matrix& part) {
    return part.encoding == first.encoding && part.input_order == first.input_order;
  });
  // Only the kernels for experts read MXFP4.
  if (alike && first.encoding == mxfp4 && first.count > 1) return {.format = WeightFormat::mxfp4};
  if (!alike || (first.encoding != fp8 && first.encoding != integers)) return {};

  int group = std::gcd(kSlabColumns, first.columns);
  int bits = 0;
  for (const Matrix& part : parts) {
    group = std::gcd(group, group_size(part));
    bits = std::max(bits, part.coding.bits);
  }
  const int groups = kSlabColumns / group;
  const Codes codes = first.encoding == fp8                             ? Codes::fp8
                      : bits == 4 && groups <= most_groups(Codes::int4) ? Codes::int4
                      : bits <= 6                                       ? Codes::int6
                                                                        : Codes::int8;
  if (groups > most_groups(codes)) return {};
  return {.format = WeightFormat::affine,
          .codes = codes,
          .groups = groups,
          .affine_bytes = affine_unit_bytes(codes, groups)};
}

Matrix as_floats(const Matrix& matrix) {
  if (matrix.encoding == dense || matrix.encoding == Matrix::Encoding::transposed) return matrix;
  auto reader = [matrix](size_t first, std::span<std::byte> out) {
    std::vector<float> weights(out.size() / sizeof(float));
    dequantize(matrix, static_cast<int64_t>(first), weights);
    std::memcpy(out.data(), weights.data(), out.size());
  };
  return {matrix.count, matrix.rows, matrix.columns, dense,
          computed(matrix.values.name, DType::f32, {matrix.count, matrix.rows, matrix.columns},
                   std::move(reader))};
}

int code_zero(const Matrix& matrix) {
  return matrix.encoding == fp8 ? 0 : 1 << (matrix.coding.bits - 1);
}

Tensor affine_terms(const Matrix& matrix, const PackedMatrix& target) {
  const int size = kSlabColumns / target.groups;
  const int groups = matrix.columns / size;
  auto reader = [matrix, size, groups, codes = target.codes](size_t first,
                                                             std::span<std::byte> out) {
    const size_t rows = out.size() / sizeof(Terms) / groups;
    const std::vector<Terms> stored = stored_terms(matrix, codes, first, rows);
    const int repeats = group_size(matrix) / size;
    for (size_t row = 0; row < rows; ++row) {
      const Terms* own = &stored[row * stored.size() / rows];
      for (int group = 0; group < groups; ++group) {
        std::memcpy(&out[(row * groups + group) * sizeof(Terms)], own + group / repeats,
                    sizeof(Terms));
      }
    }
  };
  return computed(matrix.values.name, DType::bf16, {matrix.count, matrix.rows, int64_t{2} * groups},
                  std::move(reader));
}

}  // namespace treadle::cuda
