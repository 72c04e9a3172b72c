#include "families/matrices.h"

#include <algorithm>

#include "base/error.h"
#include "format/tensor_views.h"

namespace treadle::families {
namespace {

/// The tensors that a matrix has. Each has a row for each of its rows.
template <class AnyMatrix>
auto tensors_of(AnyMatrix& matrix) {
  std::vector tensors{&matrix.values};
  auto& coding = matrix.coding;
  for (auto* part :
       {&matrix.scales, &coding.multipliers, &coding.offsets, &coding.offset_multipliers}) {
    if (*part) tensors.push_back(&**part);
  }
  return tensors;
}

bool same_format(const Matrix& a, const Matrix& b) {
  return a.encoding == b.encoding && a.block == b.block && a.coding.bits == b.coding.bits &&
         a.coding.zero == b.coding.zero && a.coding.group == b.coding.group &&
         std::ranges::equal(tensors_of(a), tensors_of(b), {}, &Tensor::element_count,
                            &Tensor::element_count);
}

std::vector<int64_t> stack_shape(const Matrix& matrix, size_t elements) {
  return {matrix.count, matrix.rows, static_cast<int64_t>(elements) / matrix.count / matrix.rows};
}

}  // namespace

Matrix grouped_integers(int bits, Tensor values, Tensor scales, std::optional<Tensor> zeros) {
  const auto size = [&](size_t from_end) {
    return static_cast<int>(from_end < values.shape.size() ? values.shape.rbegin()[from_end] : 1);
  };
  Matrix matrix{size(2), size(1), size(0), Matrix::Encoding::integers};
  matrix.block = static_cast<int>(matrix.columns / scales.shape.back());
  matrix.coding = {bits, 1 << (bits - 1), matrix.block};
  if (zeros) matrix.coding.offsets = scales;
  matrix.coding.offset_multipliers = std::move(zeros);
  matrix.values = std::move(values);
  matrix.scales = std::move(scales);
  return matrix;
}

Matrix select_rows(const Matrix& matrix, const std::vector<int>& rows) {
  Matrix selection = matrix;
  selection.rows = static_cast<int>(rows.size());
  for (Tensor* tensor : tensors_of(selection)) *tensor = select_rows(*tensor, matrix.rows, rows);
  return selection;
}

Matrix stack(std::span<const Matrix> parts, int count) {
  Matrix whole = parts.front();
  whole.rows = static_cast<int>(std::ssize(parts) * whole.count * whole.rows / count);
  whole.count = count;
  const std::vector<Tensor*> tensors = tensors_of(whole);
  std::vector<std::vector<Tensor>> pieces(tensors.size());
  for (const Matrix& part : parts) {
    if (!part.input_order.empty()) {
      fail("tensor {}: experts in activation order are not supported", part.values.name);
    }
    if (!same_format(part, parts.front())) {
      fail("tensor {}: expected the same type as {}", part.values.name, whole.values.name);
    }
    size_t index = 0;
    for (const Tensor* tensor : tensors_of(part)) pieces[index++].push_back(*tensor);
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    *tensors[i] =
        concatenate(pieces[i], stack_shape(whole, tensors[i]->element_count() * parts.size()));
  }
  return whole;
}

Matrix interleave_halves(Matrix matrix) {
  for (Tensor* tensor : tensors_of(matrix)) {
    tensor->shape = stack_shape(matrix, tensor->element_count());
    *tensor = interleave_halves(*tensor);
  }
  return matrix;
}

}  // namespace treadle::families
