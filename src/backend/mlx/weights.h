#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "backend/mlx/runtime.h"
#include "base/thread_pool.h"
#include "model/matrix.h"

namespace treadle::mlx {

/// A matrix, or a stack of them, in a form that MLX multiplies. Results are float32.
struct Weights {
  mx::array values;  ///< [rows, columns] or [count, rows, columns]; packed if there are scales.
  std::optional<mx::array> scales, biases;
  std::optional<mx::array> transposed;  ///< A view of `values`, if there are no scales.
  int bits = 0;
  int group = 0;
  const char* mode = "";
  mx::Dtype input_type = mx::bfloat16;
  std::optional<mx::array> input_order;

  /// [tokens, columns] to [tokens, rows].
  mx::array multiply(const mx::array& x) const;
  /// [..., 1, columns] to [..., 1, rows], each by the matrix of the stack that `which` names.
  mx::array multiply(const mx::array& x, const mx::array& which, bool sorted) const;
  /// [ids, columns]
  mx::array look_up(const mx::array& ids) const;

  int64_t bytes() const;
};

/// Makes arrays at once and fills them later, so that a model is refused before any of it is read.
class Loader {
 public:
  enum class Use {
    product,        ///< Floating-point values are rounded to BF16.
    exact_product,  ///< They are widened to float32.
    stack,
  };

  /// Throws, naming the tensor, unless MLX has a product for exactly these weights.
  Weights add(const Matrix& matrix, Use use = Use::product);
  /// In float32.
  mx::array add(const Tensor& tensor, mx::Shape shape);

  int64_t bytes() const { return bytes_; }
  void read(ThreadPool& pool);

 private:
  Weights add_floats(const Matrix& matrix, const mx::Shape& shape, mx::Dtype type);
  Weights add_mxfp4(const Matrix& matrix, const mx::Shape& shape);
  Weights add_integers(const Matrix& matrix, const mx::Shape& shape);
  /// Queues calls of `fill(first, count)` that cover the rows of the matrix or stack.
  void by_rows(const Matrix& matrix, const std::function<void(size_t, size_t)>& fill);

  std::vector<std::function<void()>> reads_;
  int64_t bytes_ = 0;
};

}  // namespace treadle::mlx
