#pragma once

#include "format/gguf.h"

namespace treadle::families::gguf {

/// The config.json that the file's metadata was made from, as far as the families read it.
JsonObject config_of(const Gguf& file);

/// The same for generation_config.json, but for its end tokens.
JsonObject sampling_of(const Gguf& file);

}  // namespace treadle::families::gguf
