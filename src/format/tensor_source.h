#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "format/tensor.h"

namespace treadle {

/// What a tensor is for. It decides the size of random values.
enum class Role {
  embedding,
  head,
  projection,
  router,
  expert_input,
  expert_output,
  norm,
  norm_minus_one,  ///< A norm's weights, stored less 1.
  output_norm,     ///< Of a block's output, so it sets how much the block adds.
  query_norm,      ///< In attention that has no scale of its own.
  bias,
  sinks,
  log_rates,
};

/// A tensor that a model needs.
struct TensorRequest {
  /// All but floats come as bytes: those of `int32` in a further dimension of four.
  enum class Content { floats, mxfp4_values, mxfp4_scales, fp8, int8, int32 };

  std::string name;
  std::vector<int64_t> shape;
  Role role = Role::projection;
  int inputs = 1;  ///< Of the matrix that the tensor belongs to.
  Content content = Content::floats;
};

/// What a file's header says of a tensor.
struct TensorHeader {
  std::string dtype;  ///< As safetensors spells it.
  std::vector<int64_t> shape;
};

/// The tensors of a checkpoint, by name.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  /// Whether a tensor of this name is stored, for choices that a config leaves open.
  virtual bool stores(const std::string& name) const = 0;
  /// For formats whose config leaves a type or a shape open. Throws if no file has the tensor.
  virtual TensorHeader describe(const std::string& name) const = 0;
  /// Throws if the tensor is missing, or has another shape or content. Reads none of it.
  virtual Tensor get(const TensorRequest& request) const = 0;

  /// The stored tensors that `get` has not returned, each as a vector of bytes.
  virtual std::vector<Tensor> list_unused_tensors() const { return {}; }
  /// False if only the files' headers were downloaded, in which case every tensor reads as zeros.
  virtual bool has_data() const { return true; }
};

}  // namespace treadle
