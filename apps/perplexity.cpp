#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <future>
#include <iostream>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/terminal.h"
#include "commands.h"
#include "console.h"
#include "text/tokenizer/unicode.h"

namespace treadle {
namespace {

constexpr size_t kPieceBytes = 64 << 10;
constexpr int kDefaultWindow = 2048;

/// Encodes a text of any length piece by piece. All of it is plain: it has no control tokens.
class TokenReader {
 public:
  TokenReader(std::istream& input, std::string name, const Tokenizer& tokenizer)
      : input_(input), name_(std::move(name)), tokenizer_(tokenizer) {}

  bool ended() const { return input_.eof() && unread_.empty(); }

  std::vector<TokenId> next() {
    // Chunks are cut from the normalized text, so line endings do not move their boundaries.
    while (unread_.size() < kPieceBytes && !input_.eof()) read_chunk();
    const size_t valid = tokenizer::valid_length(std::string_view(unread_).substr(0, kPieceBytes));
    const bool is_last = unread_.size() < kPieceBytes;
    const size_t seam = is_last ? 0 : last_seam(std::string_view(unread_).substr(0, valid));
    const size_t length = seam != 0 ? seam : valid;

    // Some tokenizers mark the start of a text, so a piece follows the letter before it.
    std::vector<TokenId> tokens = encode(letter_before_ + unread_.substr(0, length));
    const size_t surplus = std::min(encode(letter_before_).size(), tokens.size());
    tokens.erase(tokens.begin(), tokens.begin() + static_cast<ptrdiff_t>(surplus));
    letter_before_ = seam != 0 ? unread_.substr(seam - 1, 1) : "";
    unread_.erase(0, length);
    return tokens;
  }

 private:
  /// Validates the next bytes of the input, normalizes them and appends them to `unread_`.
  void read_chunk() {
    const size_t held = raw_bytes_.size();
    raw_bytes_.resize(kPieceBytes);
    input_.read(raw_bytes_.data() + held, static_cast<std::streamsize>(kPieceBytes - held));
    if (input_.bad()) fail("cannot read {}", name_);
    raw_bytes_.resize(held + input_.gcount());

    // Up to three bytes at the end may be the start of a character.
    size_t length = tokenizer::valid_length(raw_bytes_);
    if (raw_bytes_.size() - length > (input_.eof() ? 0 : 3)) {
      fail("{} is not valid UTF-8 at byte {}", name_, offset_ + length);
    }
    const std::string_view text = std::string_view(raw_bytes_).substr(0, length);
    // Trailing CRs are deferred to the next chunk, which may start with the LF of a CRLF.
    const size_t last_index = text.find_last_not_of('\r');
    if (!input_.eof() && last_index != text.npos) length = last_index + 1;
    unread_ += normalize_text(text.substr(0, length));
    raw_bytes_.erase(0, length);
    offset_ += length;
  }

  /// The last space between two letters, which no token spans, or 0.
  static size_t last_seam(std::string_view text) {
    const auto is_letter = [&](size_t at) { return std::isalpha(static_cast<uint8_t>(text[at])); };
    for (size_t end = text.size(); end >= 3; --end) {
      if (text[end - 2] == ' ' && is_letter(end - 3) && is_letter(end - 1)) return end - 2;
    }
    return 0;
  }

  std::vector<TokenId> encode(std::string_view text) const {
    const TextRange all{0, text.size()};
    return tokenizer_.encode(text, {.plain = {&all, 1}});
  }

  std::istream& input_;
  std::string name_;
  const Tokenizer& tokenizer_;
  std::string raw_bytes_;
  std::string unread_;
  std::string letter_before_;
  size_t offset_ = 0;
};

struct Score {
  /// Adds every token of the window but the first.
  void add(Engine& engine, const std::vector<TokenId>& window) {
    const auto done = std::make_shared<std::promise<Update>>();
    engine.submit(
        {.prompt = window, .sampling = {.logprobs = 0}, .max_tokens = 0, .prompt_logprobs = true},
        [done, all = Update()](Update update) mutable {
          append(all, std::move(update));
          if (all.finish) done->set_value(std::move(all));
        });
    const Update update = done->get_future().get();
    if (update.finish == FinishReason::error) fail("{}", update.error);
    for (const Logprobs& token : update.prompt_logprobs) loss -= token.logprob;
    tokens += std::ssize(update.prompt_logprobs);
  }

  double mean_loss() const { return loss / static_cast<double>(tokens); }

  double loss = 0;
  int64_t tokens = 0;
};

}  // namespace

int perplexity(ModelFlags model, const PerplexityFlags& flags) {
  std::ifstream file;
  if (flags.file != "-") {
    file.open(flags.file, std::ios::binary);
    file.peek();  // A folder opens, but cannot be read.
    if (file.fail()) fail("cannot read {}: {}", flags.file, std::generic_category().message(errno));
  }
  const std::string name = file.is_open() ? flags.file : "the input";
  model.prefix_caching = false;
  Pipeline pipeline = start_console_pipeline(std::move(model));
  const int limit = context_limit(pipeline.engine.layout());
  const int length = flags.window.value_or(std::min(kDefaultWindow, limit));
  if (length > limit) fail("--window is {}, but the context holds {} tokens", length, limit);

  const std::optional<TokenId> bos = pipeline.text.bos();
  std::vector<TokenId> window;
  if (bos) window.push_back(*bos);
  Score score;
  const bool shows_progress = isatty(STDERR_FILENO) != 0;
  TokenReader reader(file.is_open() ? file : std::cin, name, pipeline.text.tokenizer());
  while (!reader.ended()) {
    for (const TokenId token : reader.next()) {
      window.push_back(token);
      if (std::ssize(window) < length) continue;
      score.add(pipeline.engine, window);
      window = {bos.value_or(token)};
      if (shows_progress) {
        draw_status_line(
            fmt::format("{} tokens: {:.4f}", score.tokens, std::exp(score.mean_loss())));
      }
    }
  }
  if (window.size() > 1) score.add(pipeline.engine, window);
  if (shows_progress) draw_status_line("");
  if (score.tokens == 0) fail("{} is too short: it has no token to predict", name);

  fmt::print("perplexity  {:.4f}\nloss        {:.6f}\ntokens      {}\nwindow      {}\n",
             std::exp(score.mean_loss()), score.mean_loss(), score.tokens, length);
  return 0;
}

}  // namespace treadle
