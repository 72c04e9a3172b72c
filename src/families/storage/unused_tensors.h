#pragma once

#include <string>

#include "format/tensor_source.h"
#include "model/spec.h"

namespace treadle::families {

/// Throws, naming `origin` and the tensors, if building `spec` from `tensors` left a tensor unused
/// that could change the model's output. `decoder_prefix` is from `find_decoder_prefix`.
void reject_unused_tensors(const TensorSource& tensors, const ModelSpec& spec,
                           const std::string& decoder_prefix, const std::string& origin);

}  // namespace treadle::families
