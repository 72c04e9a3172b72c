#pragma once

#include <string_view>

namespace treadle {

/// Whether `text` contains markup that may structure a conversation: a name in angle brackets or
/// square brackets, such as `<think>` or `[INST]`. HTML tags, which Gemma's vocabulary has as added
/// tokens for ordinary text, are excluded.
bool contains_chat_tag(std::string_view text);

}  // namespace treadle
