// gpt-oss replies. A well-formed message is
//   <|start|>ROLE[ to=RECIPIENT]<|channel|>CHANNEL[ to=RECIPIENT][ TYPE]<|message|>BODY<|end|>
// with <|call|> or <|return|> in place of <|end|> on the last. Any part may be missing or repeated.

#include <algorithm>

#include "text/reply/token_parser.h"

namespace treadle {
namespace {

using Kind = ReplyDelta::Kind;

constexpr size_t kNowhere = std::string_view::npos;
constexpr std::string_view kSpaces = " \t\r\n";
constexpr std::string_view kAssistant = "assistant";
constexpr std::string_view kTo = "to=";
constexpr std::string_view kFunctions = "functions.";
/// A header this long has lost its <|message|>.
constexpr size_t kMaxHeaderBytes = 512;

std::string_view skip_spaces(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kSpaces), text.size()));
}

std::string_view first_word(std::string_view text) {
  return text.substr(0, text.find_first_of(" \t\r\n<{"));
}

/// Whether `text` is the start of `word`, or starts with it.
bool may_be(std::string_view text, std::string_view word) {
  return word.starts_with(text) || text.starts_with(word);
}

struct Header {
  std::string_view role() const { return has_role ? first_word(skip_spaces(text)) : kAssistant; }

  std::string_view channel() const {
    return channel_at == kNowhere ? "" : skip_spaces(std::string_view(text).substr(channel_at));
  }

  std::string_view recipient() const {
    const size_t at = text.find(kTo);
    if (at == kNowhere) return "";
    std::string_view name = first_word(std::string_view(text).substr(at + kTo.size()));
    if (name == kAssistant) return "";
    if (name.starts_with(kFunctions)) name.remove_prefix(kFunctions.size());
    return name;
  }

  /// Whether the text so far is a body that came with no header.
  bool is_prose() const {
    const std::string_view start = skip_spaces(text);
    return !has_role && channel_at == kNowhere && !may_be(start, kTo) &&
           !kAssistant.starts_with(start) &&
           !(start.starts_with(kAssistant) &&
             may_be(skip_spaces(start.substr(kAssistant.size())), kTo));
  }

  /// What follows the header's own words, when <|message|> never came.
  std::string_view stray_body() const {
    if (text.find(kTo) != kNowhere) {
      return std::string_view(text).substr(std::min(text.find('{'), text.size()));
    }
    return skip_spaces(channel().substr(first_word(channel()).size()));
  }

  /// With a space in place of each marker.
  std::string text;
  /// The text begins with a role that is not yet known to be the assistant.
  bool has_role = false;
  size_t channel_at = kNowhere;
};

class HarmonyParser final : public TokenParser {
 public:
  HarmonyParser(const Tokenizer& tokenizer, std::span<const TokenId> prompt)
      : TokenParser(tokenizer) {
    // The prompt ends inside a message. Reading that much again gives the state to start from.
    const auto start = std::find(prompt.rbegin(), prompt.rend(), start_);
    if (start == prompt.rend()) return;
    const std::vector<ReplyDelta> deltas = push(prompt.last(start - prompt.rbegin() + 1));
    if (kind_ == Kind::arguments) {
      // The reply completes a call, so it repeats that call's name and its arguments so far.
      const auto call = std::ranges::find_last(deltas, Kind::call, &ReplyDelta::kind);
      for (const ReplyDelta& delta : call) out_.add(delta.kind, delta.text);
    }
    if (header_ && header_->text == kAssistant) header_.emplace();
  }

 private:
  void on_text(std::string_view text) override {
    if (!header_) return write(text);
    header_->text += text;
    if (header_->is_prose()) {
      const std::string prose = std::move(header_->text);
      begin_body(Header());
      write(prose);
    } else if (header_->text.size() > kMaxHeaderBytes) {
      salvage_header();
    }
  }

  void on_marker(TokenId token) override {
    if (token == start_ || token == end_ || token == call_ || token == return_) {
      if (header_ && token != start_) salvage_header();
      if (kind_ == Kind::arguments && !wrote_) write("{}");
      kind_.reset();
      header_ = Header{.has_role = token == start_};
    } else if (token == channel_) {
      if (!header_) header_.emplace();
      header_->text += ' ';
      header_->channel_at = header_->text.size();
    } else if (header_ && token == message_) {
      begin_body(*header_);
    } else if (header_) {
      header_->text += ' ';
    }
  }

  void on_finish() override {
    // A lone word is more likely the rest of a header that was cut off than a body.
    if (header_ && header_->stray_body().find_first_of(" {") != kNowhere) salvage_header();
  }

  void salvage_header() {
    const std::string body(header_->stray_body());
    begin_body(*header_);
    write(body);
  }

  void begin_body(const Header& header) {
    wrote_ = false;
    if (!header.role().empty() && !header.role().starts_with(kTo) && header.role() != kAssistant) {
      kind_.reset();  // The model is making up a tool's answer, or the user's.
    } else if (!header.recipient().empty()) {
      kind_ = Kind::arguments;
      out_.add(Kind::call, header.recipient());
    } else {
      kind_ = header.channel().starts_with("analysis") ? Kind::reasoning : Kind::content;
    }
    header_.reset();
  }

  void write(std::string_view text) {
    if (!kind_ || text.empty()) return;
    if (!wrote_ && kind_ != Kind::arguments &&
        std::exchange(kind_ == Kind::content ? had_content_ : had_reasoning_, true)) {
      out_.add(*kind_, "\n");
    }
    wrote_ = true;
    out_.add(*kind_, text);
  }

  const TokenId start_ = marker("<|start|>");
  const TokenId channel_ = marker("<|channel|>");
  const TokenId message_ = marker("<|message|>");
  const TokenId end_ = marker("<|end|>");
  const TokenId call_ = marker("<|call|>");
  const TokenId return_ = marker("<|return|>");

  /// Empty while a body is being read.
  std::optional<Header> header_ = Header();
  /// What the body is. Empty if it is to be dropped.
  std::optional<Kind> kind_;
  bool wrote_ = false;
  bool had_content_ = false;
  bool had_reasoning_ = false;
};

}  // namespace

std::unique_ptr<ReplyParser> make_harmony_parser(const Tokenizer& tokenizer,
                                                 const ReplyOptions& options) {
  return std::make_unique<HarmonyParser>(tokenizer, options.prompt);
}

}  // namespace treadle
