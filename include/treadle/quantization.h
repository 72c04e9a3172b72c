#pragma once

namespace treadle {

/// What becomes of the matrices that a checkpoint stores as floats, as they are loaded.
enum class Quantization { none, int8, int4 };

}  // namespace treadle
