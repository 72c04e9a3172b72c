#pragma once

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "format/tensor_source.h"
#include "model/matrix.h"

namespace treadle::families {

struct MatrixRequest {
  std::string name;  ///< Of the module, as in "model.layers.0.mlp.up_proj".
  int rows = 0;
  int columns = 0;
  /// Small matrices that steer, such as gates, should be `router`: those are never quantised.
  Role role = Role::projection;
};

struct ExpertsRequest {
  /// How transformers stores a family's experts.
  enum class Storage {
    halves,       ///< Expert by expert, or stacked with the gate's rows before those of `up`.
    interleaved,  ///< Stacked with gate and `up` alternating: transposed, or in MXFP4.
  };

  std::string name;  ///< Of the module, as in "model.layers.0.mlp.experts".
  int count = 0;
  int inner = 0;
  int width = 0;
  Storage storage = Storage::halves;
};

/// The two stacks of an `ExpertsBlock`.
struct ExpertMatrices {
  Matrix gate_up, down;
};

struct TablesRequest {
  std::string embedding, head;  ///< Names of modules.
  int vocabulary = 0;
  int width = 0;
  bool tied = false;
};

/// A model's weights under the names that transformers gives them, however they are stored.
class Checkpoint {
 public:
  virtual ~Checkpoint() = default;

  /// As in `TensorSource`, for norms, biases and other tensors of floats.
  virtual bool stores(const std::string& name) const = 0;
  virtual Tensor get(const TensorRequest& request) const = 0;

  virtual Matrix matrix(const MatrixRequest& request) const = 0;
  virtual ExpertMatrices experts(const ExpertsRequest& request) const = 0;
  /// The embedding and the head. If they are one matrix, they share their data.
  virtual std::pair<Matrix, Matrix> tables(const TablesRequest& request) const = 0;
};

/// weight = scale * (value - 2^(bits - 1) - zero), with a scale and perhaps a signed byte of
/// `zeros` for each group of a row. The shapes of `values` and `scales` give the sizes.
Matrix grouped_integers(int bits, Tensor values, Tensor scales, std::optional<Tensor> zeros);

/// The rows named, in that order, of a matrix that is no stack: to split or reorder a projection.
Matrix select_rows(const Matrix& matrix, const std::vector<int>& rows);

/// Matrices of one shape and format, end to end, as a stack of `count`.
Matrix stack(std::span<const Matrix> parts, int count);

/// In each matrix of a stack, moves the first half of the rows to the even places.
Matrix interleave_halves(Matrix matrix);

}  // namespace treadle::families
