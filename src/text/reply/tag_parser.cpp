// Replies that are text, maybe with reasoning between tags and with calls.

#include <algorithm>
#include <ranges>

#include "text/reply/json_call.h"
#include "text/reply/token_parser.h"

namespace treadle {
namespace {

using Calls = ReplyFormat::Calls;
using Kind = ReplyDelta::Kind;

constexpr std::string_view kThoughtLabel = "thought\n";

class TagParser final : public TokenParser {
 public:
  TagParser(const ReplyFormat& format, const Tokenizer& tokenizer, const ReplyOptions& options)
      : TokenParser(tokenizer),
        calls_(options.tools ? format.calls : Calls::none),
        schemas_(options.schemas),
        channels_(format.calls == Calls::tagged_braces) {
    if (format.think_tags) {
      open_think_ = marker(format.open_think());
      close_think_ = marker(format.close_think());
    }
    if (pads_calls() || calls_ == Calls::tagged_braces) {
      open_call_ = marker(format.open_call());
      close_call_ = marker(format.close_call());
    }
    if (calls_ == Calls::tagged_braces) quote_ = marker(ReplyFormat::kQuote);
    if (calls_ == Calls::listed_json || calls_ == Calls::named_json) {
      open_call_ = marker("[TOOL_CALLS]");
      open_id_ = marker("[CALL_ID]");
      open_arguments_ = marker("[ARGS]");
    }
    thinking_ = leaves_think_open(options.prompt);
    expect_bare_call();
  }

 private:
  bool pads_calls() const { return calls_ == Calls::tagged_json || calls_ == Calls::tagged_xml; }

  bool leaves_think_open(std::span<const TokenId> prompt) const {
    for (const TokenId token : prompt | std::views::reverse) {
      if (token == open_think_) return true;
      if (token == close_think_ || tokenizer_.is_control(token)) break;
    }
    return false;
  }

  void on_text(std::string_view text) override {
    for (; !label_.empty() && text.starts_with(label_[0]); text.remove_prefix(1)) {
      label_.remove_prefix(1);
    }
    if (!text.empty()) end_label();
    while (true) {
      text.remove_prefix(std::min(text.find_first_not_of(padding_), text.size()));
      if (text.empty()) return;
      padding_ = "";
      if (header_) {
        if (!header_->in_id) header_->name += text;
        return;
      }
      if (!call_) return write(text);
      const size_t count = call_->read(text, out_);
      thinking_ &= !call_->begun();
      if (!call_->over()) return;
      // What proves to be no call may stop inside a character: the deltas join it again.
      text.remove_prefix(count);
      end_call();
    }
  }

  void on_marker(TokenId token) override {
    const bool quoted = call_ && call_->in_string();
    // These models sometimes go from their reasoning to a call without closing it.
    const bool breaks_thought = thinking_ && token == open_call_ &&
                                (calls_ == Calls::tagged_xml || calls_ == Calls::tagged_braces);
    end_label();
    if (token == open_think_ && (!out_.begun() || (channels_ && !call_)) && !quoted && !header_) {
      call_.reset();
      thinking_ = true;
      cross_tag();
      if (channels_) label_ = kThoughtLabel;
    } else if (token == close_think_ && thinking_) {
      if (call_) end_call();
      thinking_ = false;
      cross_tag();
      expect_bare_call();
    } else if ((token == open_call_ || token == close_call_) && (!thinking_ || breaks_thought) &&
               !quoted) {
      if (call_) call_->complete(out_);
      if (call_) end_call();
      cross_tag();
      if (token == open_call_) begin_call();
    } else if (token == quote_ && call_) {
      call_->quote(out_);
    } else if (token == open_id_ && header_) {
      header_->in_id = true;
    } else if (token == open_arguments_ && header_) {
      call_ = JsonCall::named(std::move(header_->name));
      header_.reset();
    } else if (!tokenizer_.is_special(token)) {
      on_text(tokenizer_.bytes(token));
    }
  }

  /// What began like a channel's name, and was not, is reasoning.
  void end_label() {
    const size_t left = std::exchange(label_, {}).size();
    if (left > 1) write(kThoughtLabel.substr(0, kThoughtLabel.size() - left));
  }

  void on_finish() override {
    end_label();
    if (header_) write(header_->name);
    if (call_) end_call();
    emit("");
  }

  void begin_call() {
    if (calls_ == Calls::named_json) {
      header_ = Header{};
    } else if (calls_ == Calls::tagged_xml) {
      call_ = read_xml_call(schemas_);
    } else if (calls_ == Calls::tagged_braces) {
      call_ = read_braced_call();
    } else {
      call_ = std::make_unique<JsonCall>(true);
    }
    if (calls_ == Calls::listed_json) padding_ = " \n[";
  }

  void expect_bare_call() {
    if (calls_ == Calls::bare_json && !thinking_) call_ = std::make_unique<JsonCall>(false);
  }

  void end_call() {
    const std::string text = call_->close(out_);
    const bool was_call = call_->begun();
    call_.reset();
    if (!was_call) return write(text);
    if (calls_ == Calls::listed_json) {
      call_ = std::make_unique<JsonCall>(true);
      padding_ = " \n,]";
      return;
    }
    padding_ = calls_ == Calls::bare_json ? " \n;," : " \n";
    expect_bare_call();
  }

  /// Templates put line breaks around a tag; they are no part of the text.
  void cross_tag() {
    held_newlines_ = 0;
    padding_ = "\n";
  }

  void write(std::string_view text) {
    const bool tag_may_follow =
        thinking_ || pads_calls() || (open_think_ != kNoToken && !out_.begun());
    const size_t kept = tag_may_follow ? text.find_last_not_of('\n') + 1 : text.size();
    if (kept > 0) emit(text.substr(0, kept));
    held_newlines_ += text.size() - kept;
  }

  void emit(std::string_view text) {
    out_.add(thinking_ ? Kind::reasoning : Kind::content,
             std::string(std::exchange(held_newlines_, 0), '\n').append(text));
  }

  /// What comes before the arguments of a `named_json` call. The server gives calls their ids.
  struct Header {
    std::string name;
    bool in_id = false;
  };

  Calls calls_;
  std::shared_ptr<const nlohmann::ordered_json> schemas_;
  bool channels_;  ///< Reasoning begins with a label, and may come at any point.
  TokenId open_think_ = kNoToken;
  TokenId close_think_ = kNoToken;
  TokenId open_call_ = kNoToken;
  TokenId close_call_ = kNoToken;
  TokenId open_id_ = kNoToken;
  TokenId open_arguments_ = kNoToken;
  TokenId quote_ = kNoToken;

  bool thinking_ = false;
  std::optional<Header> header_;
  std::unique_ptr<CallReader> call_;
  std::string_view label_;  ///< What is still to come of it.
  /// Characters to drop until another one comes.
  std::string_view padding_;
  size_t held_newlines_ = 0;
};

}  // namespace

std::unique_ptr<ReplyParser> make_tag_parser(const ReplyFormat& format, const Tokenizer& tokenizer,
                                             const ReplyOptions& options) {
  return std::make_unique<TagParser>(format, tokenizer, options);
}

}  // namespace treadle
