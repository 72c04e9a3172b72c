#pragma once

#include <vector>

#include "families/model.h"
#include "format/gguf.h"

namespace treadle::families::gguf {

/// The file's vocabulary as a tokenizer.json, and its template.
EmbeddedText text_of(const Gguf& file);

/// The tokens that end a reply. A file names one at most for each purpose, so the others are known
/// by their spelling, as in llama.cpp.
std::vector<int64_t> end_tokens_of(const Gguf& file);

}  // namespace treadle::families::gguf
