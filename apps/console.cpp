#include "console.h"

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/terminal.h"

namespace treadle {
namespace {

using Clock = std::chrono::steady_clock;

/// One of the standard streams. On a terminal, control characters from the model are escaped.
class Channel {
 public:
  Channel(std::FILE* file, bool dim) : file_(file), terminal_(isatty(fileno(file))), dim_(dim) {}

  bool terminal() const { return terminal_; }

  void write(std::string text) {
    if (terminal_) {
      std::erase(text, '\r');  // CRLF is displayed as a line break.
      text = escape_controls(text, "\n\t");
    }
    if (text.empty()) return;
    line_open_ = text.back() != '\n';
    fmt::print(file_, "{}", terminal_ && dim_ ? "\x1b[2m" + text + "\x1b[0m" : text);
    if (std::fflush(file_) != 0) fail("cannot write the reply: {}", std::strerror(errno));
  }

  void end_line() {
    if (line_open_) write("\n");
  }

 private:
  std::FILE* file_;
  bool terminal_;
  bool dim_;
  bool line_open_ = false;
};

}  // namespace

Pipeline start_console_pipeline(ModelFlags flags) {
  if (flags.executor.max_sequences == 0) flags.executor.max_sequences = 1;
  return start_pipeline(load_model(flags));
}

TextRequest plain_request(const Pipeline& pipeline, std::vector<TokenId> prompt,
                          const ReplyFlags& flags) {
  return {.prompts = {std::move(prompt)},
          .sampling = flags.sampling.applied_to(pipeline.default_sampling),
          .max_tokens = flags.max_tokens,
          .reply = {.stop = flags.stop}};
}

TextRequest chat_request(const Pipeline& pipeline, std::span<const Message> messages,
                         const ReplyFlags& flags) {
  auto json = nlohmann::ordered_json::array();
  if (flags.system) json.push_back({{"role", "system"}, {"content", *flags.system}});
  for (const auto& [role, content] : messages)
    json.push_back({{"role", role}, {"content", content}});
  TextRequest request = plain_request(
      pipeline, pipeline.text.encode_chat({.messages = &json}, flags.reasoning_effort), flags);
  request.reply.chat = true;
  return request;
}

std::string print_reply(Pipeline& pipeline, const TextRequest& request,
                        const std::atomic<bool>& interrupted) {
  Channel answer(stdout, /*dim=*/false);
  Channel aside(stderr, /*dim=*/true);
  Reply whole;
  Clock::time_point first_token;
  Generation generation(pipeline, request);
  while (!generation.done() && !interrupted) {
    for (Reply& reply : generation.poll(std::chrono::milliseconds(50))) {
      if (whole.update.tokens.empty()) first_token = Clock::now();
      for (const auto& [kind, text] : reply.deltas) {
        const bool is_answer = kind == ReplyDelta::Kind::content;
        if (is_answer) aside.end_line();
        (is_answer ? answer : aside).write(text);
      }
      whole.append(std::move(reply));
    }
  }
  const std::chrono::duration<double> decoding = Clock::now() - first_token;
  aside.end_line();
  answer.end_line();

  const auto finish = whole.update.finish;
  const size_t tokens = whole.update.tokens.size();
  if (finish == FinishReason::error) fail("{}", whole.update.error);
  if (finish == FinishReason::length && !request.max_tokens) aside.write("[the context is full]\n");
  if (!finish) {
    aside.write("[stopped]\n");
  } else if (aside.terminal() && tokens > 1) {
    aside.write(fmt::format("[{} tokens, {:.1f} tokens/s]\n", tokens,
                            static_cast<double>(tokens - 1) / decoding.count()));
  }
  return whole.text();
}

std::string normalize_text(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  std::string normalized;
  size_t pending_cr_count = 0;
  for (const char character : text) {
    if (character == '\r') {
      ++pending_cr_count;
      continue;
    }
    if (character != '\n') normalized.append(pending_cr_count, '\n');
    pending_cr_count = 0;
    normalized += character;
  }
  normalized.append(pending_cr_count, '\n');
  return normalized;
}

}  // namespace treadle
