#pragma once

#include <string_view>

#include "format/json_object.h"

namespace treadle::families {

/// What a config says of its quantised matrices. A checkpoint may leave any module in floats or
/// give it other sizes, so the stored tensors have the last word.
struct Scheme {
  enum class Method { none, mxfp4, fp8, awq, gptq, compressed_integers };

  Method method = Method::none;
  int bits = 8;
  int block_rows = 1;     ///< Rows that share a scale.
  int block_columns = 0;  ///< Columns that share one. Zero is all of them.
  bool symmetric = true;
  int zero_point_excess = 0;  ///< Added to stored zero points: GPTQ's first version has 1.
};

/// Refuses by name what cannot be loaded. `only_method`, unless it is empty, is the one
/// `quant_method` that the family takes.
Scheme read_scheme(const JsonObject& config, std::string_view only_method);

}  // namespace treadle::families
