#pragma once

#include "text/tokenizer.h"

namespace treadle {

/// A byte-level vocabulary for a model with random weights and no tokenizer: the 256 bytes, then
/// made-up words of a usual length.
Tokenizer synthetic_tokenizer(int size);

}  // namespace treadle
