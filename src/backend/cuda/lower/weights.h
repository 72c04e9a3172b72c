#pragma once

#include <span>
#include <vector>

#include "backend/cuda/kernels/linear.h"
#include "backend/cuda/kernels/pack.h"
#include "backend/cuda/runtime/device.h"
#include "model/spec.h"

namespace treadle::cuda {

struct PackedLinear {
  PackedMatrix weights;
  const float* bias = nullptr;
  IdleWork idle_work;
};

/// One tensor's rows within a packed matrix.
struct LinearPart {
  const Linear& linear;
  RowMap map;
};

/// Owns a model's weights on the device. Matrices are given their memory first and read later, so
/// that whatever else has to fit can be checked before any long work.
class Weights {
 public:
  /// With `counts_only` it takes no memory: its addresses are not null, but lead nowhere.
  explicit Weights(bool counts_only = false) : counts_only_(counts_only) {}

  /// `rows` is padded to a multiple of `row_multiple`.
  PackedLinear add(const std::vector<LinearPart>& parts, int row_multiple = kSlabColumns);
  PackedLinear add(const Linear& linear) { return add(std::vector<LinearPart>{{linear, {}}}); }
  /// A stack of `count` matrices of `rows` rows. A part's map may lead past its first matrices.
  PackedLinear add_stack(const std::vector<LinearPart>& parts, int count, int rows);
  /// A matrix whose rows can also be looked up.
  PackedMatrix add_table(const Matrix& table);

  /// A vector with one value for each row, padded to whole slabs.
  const float* add_vector(const Tensor& tensor, RowMap map = {});
  const float* add_floats(std::span<const float> values);

  /// Reads, uploads and packs every matrix, on many threads.
  void load();

  bool counts_only() const { return counts_only_; }
  int64_t bytes() const { return bytes_; }
  /// The most columns of a matrix that has an `input_order`.
  int reordered_columns() const { return reordered_columns_; }

 private:
  /// A stretch of one tensor that fits a staging buffer.
  struct Piece {
    Tensor tensor;
    size_t offset = 0;
    size_t bytes = 0;
    PackParams params;
  };
  class Uploader;

  std::byte* allocate(size_t bytes);
  template <class T>
  const T* upload(std::span<const T> values);
  void add_matrix(const Matrix& matrix, RowMap map, const PackedMatrix& target);
  void add_pieces(const Matrix& matrix, const Tensor& tensor, PackParams params);

  bool counts_only_;
  std::vector<DeviceArray<std::byte>> memory_;
  std::vector<Piece> pieces_;
  int64_t bytes_ = 0;
  int reordered_columns_ = 0;
};

}  // namespace treadle::cuda
