#pragma once

#include <atomic>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "commands.h"

namespace treadle {

struct Message {
  std::string role;
  std::string content;
};

/// Loads the model for one user at a terminal.
Pipeline start_console_pipeline(ModelFlags flags);

TextRequest plain_request(const Pipeline& pipeline, std::vector<TokenId> prompt,
                          const ReplyFlags& flags);
/// The flags' system message, if any, goes before `messages`.
TextRequest chat_request(const Pipeline& pipeline, std::span<const Message> messages,
                         const ReplyFlags& flags);

/// Streams the answer to stdout and the reasoning to stderr, until the reply ends or `interrupted`
/// is set. Returns the answer so far.
std::string print_reply(Pipeline& pipeline, const TextRequest& request,
                        const std::atomic<bool>& interrupted = false);

/// Removes a leading byte-order mark and converts CR, CRLF and CRCRLF line endings to LF.
std::string normalize_text(std::string_view text);

}  // namespace treadle
