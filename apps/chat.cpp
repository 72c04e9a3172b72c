#include <histedit.h>
#include <unistd.h>

#include <clocale>
#include <csignal>
#include <iostream>
#include <memory>
#include <optional>
#include <sstream>
#include <utility>

#include "base/error.h"
#include "base/terminal.h"
#include "commands.h"
#include "console.h"

namespace treadle {
namespace {

constexpr std::string_view kHelp =
    "Ctrl-C stops a reply and Ctrl-D or /exit quits. /clear starts afresh.\n"
    "A message of several lines goes between lines of \"\"\".\n";
constexpr std::string_view kFence = R"(""")";

std::atomic<bool> interrupted;

/// Lines from a terminal, with editing and history, or from a pipe.
class LineReader {
 public:
  LineReader() {
    if (!isatty(STDIN_FILENO)) return;
    std::setlocale(LC_CTYPE, "C.UTF-8");
    editor_.reset(el_init("treadle", stdin, isatty(STDOUT_FILENO) ? stdout : stderr, stderr));
    history_.reset(history_init());
    HistEvent event;
    history(history_.get(), &event, H_SETSIZE, 1000);
    el_set(editor_.get(), EL_HIST, history, history_.get());
    el_set(editor_.get(), EL_EDITOR, "emacs");
    el_set(editor_.get(), EL_SIGNAL, 1);
    el_set(editor_.get(), EL_PROMPT, +[](EditLine*) { return prompt_; });

    // Ctrl-C is a key while a line is edited, since a signal between two reads would go unnoticed.
    const auto cancel = +[](EditLine*, int) -> unsigned char {
      cancelled_ = true;
      return CC_EOF;
    };
    el_set(editor_.get(), EL_SETTY, "-d", "-intr", "intr=", nullptr);
    el_set(editor_.get(), EL_ADDFN, "cancel", "Abandon the line", cancel);
    el_set(editor_.get(), EL_BIND, "^C", "cancel", nullptr);
    std::signal(SIGINT, [](int) { interrupted = true; });
  }

  bool interactive() const { return editor_ != nullptr; }

  /// Whether Ctrl-C ended the last read.
  bool cancelled() const { return cancelled_; }

  /// Absent at the end of the input, and on Ctrl-C.
  std::optional<std::string> read(const char* prompt) {
    if (!interactive()) return read_piped_line();
    prompt_ = prompt;
    cancelled_ = false;
    int length = 0;
    const char* edited = el_gets(editor_.get(), &length);
    if (edited == nullptr) {
      fmt::print(stderr, "\n");
      return std::nullopt;
    }
    std::string line = edited;
    if (line.ends_with('\n')) line.pop_back();
    HistEvent event;
    if (!line.empty()) history(history_.get(), &event, H_ENTER, line.c_str());
    return line;
  }

 private:
  std::optional<std::string> read_piped_line() {
    std::string line;
    while (!std::getline(buffered_lines_, line)) {
      if (!std::getline(std::cin, line)) return std::nullopt;
      buffered_lines_ = std::istringstream(normalize_text(line + '\n'));
    }
    return line;
  }

  std::istringstream buffered_lines_;  ///< With CR line endings, one read returns several lines.
  static inline const char* prompt_ = "";
  static inline bool cancelled_ = false;
  std::unique_ptr<History, decltype(&history_end)> history_{nullptr, history_end};
  std::unique_ptr<EditLine, decltype(&el_end)> editor_{nullptr, el_end};
};

/// Absent at the end of the input. Ctrl-C gives an empty message.
std::optional<std::string> read_message(LineReader& reader) {
  std::optional<std::string> message = reader.read("> ");
  if (message == kFence) {
    message = "";
    for (auto line = reader.read(". "); line && *line != kFence; line = reader.read(". ")) {
      *message += message->empty() ? *line : "\n" + *line;
    }
  }
  if (!reader.cancelled()) return message;
  fmt::print(stderr, "Ctrl-D or /exit quits.\n");
  return "";
}

}  // namespace

int chat(ModelFlags model, const ReplyFlags& flags) {
  model.needs_chat_template = true;
  Pipeline pipeline = start_console_pipeline(std::move(model));
  LineReader reader;
  if (reader.interactive()) fmt::print(stderr, "{}\n", kHelp);

  std::vector<Message> messages;
  for (auto text = read_message(reader); text && *text != "/exit"; text = read_message(reader)) {
    if (*text == "/clear") {
      messages.clear();
    } else if (*text == "/help") {
      fmt::print(stderr, "{}", kHelp);
    } else if (!text->empty()) {
      messages.push_back({"user", *text});
      interrupted = false;
      try {
        const TextRequest request = chat_request(pipeline, messages, flags);
        messages.push_back({"assistant", print_reply(pipeline, request, interrupted)});
      } catch (const InvalidArgument& error) {
        if (!reader.interactive()) throw;
        messages.pop_back();
        print_diagnostic(fmt::format("{}; /clear starts afresh", error.what()));
      }
      if (reader.interactive()) fmt::print(stderr, "\n");
    }
  }
  return 0;
}

}  // namespace treadle
