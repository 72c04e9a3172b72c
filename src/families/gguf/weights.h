#pragma once

#include <set>

#include "families/matrices.h"
#include "format/gguf.h"
#include "model/spec.h"

namespace treadle::families::gguf {

/// A file's tensors under transformers' names, with what llama.cpp's converter did to them undone.
class Weights : public Checkpoint {
 public:
  /// `config` is `config_of(file)`, and `file` must outlive this.
  Weights(const Gguf& file, JsonObject config);

  bool stores(const std::string& name) const override;
  Tensor get(const TensorRequest& request) const override;
  Matrix matrix(const MatrixRequest& request) const override;
  ExpertMatrices experts(const ExpertsRequest& request) const override;
  std::pair<Matrix, Matrix> tables(const TablesRequest& request) const override;

  /// Applies the file's own RoPE factors to the spec that was built from these weights. Throws if
  /// that left a tensor unused, since the model would then not be the one in the file.
  void finish(ModelSpec& spec) const;

 private:
  /// Empty if the file's architecture has no such tensor.
  std::string stored_name(const std::string& name) const;
  const GgufTensor& find(const std::string& stored) const;
  /// Throws unless the tensor has this shape, dimensions of 1 aside.
  Matrix whole(const std::string& stored, int count, int rows, int columns) const;
  /// A matrix that may be part of a fused one, with its rows in transformers' order.
  Matrix rows_of(const std::string& stored, int rows, int columns) const;
  /// For each row in transformers, its row in the file. Empty if they are the same.
  std::vector<int> row_order(std::string_view part, int rows) const;
  std::vector<int> value_head_order(int rows, int unit) const;
  /// The stack whose rows alternate between those of `ffn_gate_exps` and `ffn_up_exps`.
  Matrix gate_and_up(const std::string& layer, const char* suffix, int count, int rows,
                     int columns) const;

  const Gguf& file_;
  JsonObject config_;
  std::string model_type_;
  mutable std::set<std::string> used_;
};

}  // namespace treadle::families::gguf
