#pragma once

#include <memory>

#include "families/matrices.h"
#include "treadle/quantization.h"

namespace treadle::families {

/// The checkpoint with its matrices of floats rounded to integers as they are read. Routers stay as
/// they are, and the embedding and the head get 8 bits at least.
std::shared_ptr<Checkpoint> quantized(std::shared_ptr<Checkpoint> checkpoint,
                                      Quantization quantization);

}  // namespace treadle::families
