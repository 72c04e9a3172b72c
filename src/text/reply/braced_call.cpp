#include "text/grammar/schema.h"
#include "text/reply/arguments.h"
#include "text/reply/call_reader.h"

namespace treadle {
namespace {

using Kind = ReplyDelta::Kind;

constexpr std::string_view kOpening = "call:";

/// Writes its own punctuation, so that the arguments are valid JSON once their brackets close,
/// whatever commas and colons the model has added or left out.
class BracedCall final : public CallReader {
 public:
  size_t read(std::string_view text, Deltas& out) override {
    size_t count = 0;
    for (; count < text.size() && !over_; ++count) {
      if (!begun_) {
        read_name(text[count], out);
      } else if (quoted_) {
        json_ += escaped(text.substr(count, 1));
      } else {
        read_bare(text[count]);
      }
    }
    release(out);
    return count;
  }

  void quote(Deltas& out) override {
    if (!begun_) return;
    if (!quoted_) {
      end_word();
      begin_item();
    }
    quoted_ = !quoted_;
    json_ += '"';
    release(out);
  }

  void complete(Deltas& /*out*/) override {
    while (!open_.empty()) {
      end_word();
      close_bracket();
    }
  }

  std::string close(Deltas& out) override {
    if (!begun_) return std::move(word_);
    end_word();
    release(out);
    return "";
  }

  bool in_string() const override { return quoted_; }

 private:
  struct Bracket {
    bool is_object = false;
    size_t items = 0;  ///< Begun so far. Keys and values each count.

    bool wants_key() const { return is_object && items % 2 == 0; }
  };

  void read_name(char byte, Deltas& out) {
    word_ += byte;
    if (word_.size() <= kOpening.size()) {
      over_ = !kOpening.starts_with(word_);
    } else if (byte == '{') {
      const std::string name(trimmed({word_.begin() + kOpening.size(), word_.end() - 1}));
      over_ = name.empty();
      if (over_) return;
      begun_ = true;
      out.add(Kind::call, name);
      word_.clear();
      open(byte);
    }
  }

  void read_bare(char byte) {
    const bool wants_key = open_.back().wants_key();
    if (in_json_string_) {
      in_json_string_ = escaped_ || byte != '"';
      escaped_ = !escaped_ && byte == '\\';
      word_ += byte;
    } else if (byte == ',' || (byte == ':' && (wants_key || word_.empty()))) {
      end_word();
    } else if (byte == '}' || byte == ']') {
      end_word();
      close_bracket();
    } else if (!word_.empty()) {
      word_ += byte;
    } else if ((byte == '{' || byte == '[') && !wants_key) {
      begin_item();
      open(byte);
    } else if (kWhiteSpace.find(byte) == kWhiteSpace.npos) {
      in_json_string_ = byte == '"';
      word_ += byte;
    }
  }

  void end_word() {
    in_json_string_ = escaped_ = false;
    if (word_.empty()) return;
    const std::string_view word = trimmed(word_);
    const int types = open_.back().wants_key() ? 0 : grammar::types::kAll;
    begin_item();
    // Now and then the model quotes as JSON does.
    const bool is_json = word.starts_with('"') && word.ends_with('"') &&
                         word.find('\0') == word.npos && grammar::Json::accept(word);
    json_ += is_json ? std::string(word) : typed_value(word, types);
    word_.clear();
  }

  void begin_item() {
    Bracket& bracket = open_.back();
    if (bracket.items > 0) json_ += bracket.is_object && !bracket.wants_key() ? ": " : ", ";
    ++bracket.items;
  }

  void open(char bracket) {
    json_ += bracket;
    open_.push_back({.is_object = bracket == '{'});
  }

  void close_bracket() {
    const Bracket bracket = open_.back();
    if (bracket.is_object && !bracket.wants_key()) json_ += ": null";
    json_ += bracket.is_object ? '}' : ']';
    open_.pop_back();
    over_ = open_.empty();
  }

  void release(Deltas& out) { out.add(Kind::arguments, std::exchange(json_, {})); }

  std::vector<Bracket> open_;
  std::string word_;  ///< The call's opening, or a key or a value that has no quote tokens.
  std::string json_;  ///< Not yet released.
  bool quoted_ = false;
  bool in_json_string_ = false;
  bool escaped_ = false;
};

}  // namespace

std::unique_ptr<CallReader> read_braced_call() { return std::make_unique<BracedCall>(); }

}  // namespace treadle
