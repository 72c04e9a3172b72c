#pragma once

#include <cstdint>

#include "model/spec.h"

namespace treadle {

/// Throws, naming the tensor or block, unless the spec agrees with itself and has sizes that back
/// ends may assume: attention heads of size 64, 128, 256 or 512, delta-net heads of size 64 or
/// 128, convolutions of 2 to 8 taps, and widths that are multiples of 32.
void validate(const ModelSpec& spec);

/// Bytes of all the weights as they are stored. A tied head counts once.
int64_t weight_bytes(const ModelSpec& spec);

}  // namespace treadle
