#include "text/detokenizer.h"

#include <cstdint>

namespace treadle {
namespace {

/// The length of the character that `lead` begins, or 0 if it begins none.
size_t character_length(uint8_t lead) {
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  return lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
}

/// Whether `byte` may follow `begun`, the start of a character. The second byte's range rules out
/// overlong forms, surrogates and anything above U+10FFFF.
bool continues(std::string_view begun, uint8_t byte) {
  const uint8_t lead = begun.size() == 1 ? begun[0] : 0;
  const int low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
  const int high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
  return low <= byte && byte <= high;
}

}  // namespace

Detokenizer::Detokenizer(const Tokenizer& tokenizer, const DecodeOptions& options)
    : tokenizer_(&tokenizer),
      skip_special_tokens_(options.skip_special_tokens),
      drop_space_(tokenizer.decode_rules().drop_leading_space && !options.continues_text) {}

std::string Detokenizer::push(TokenId token) {
  if (skip_special_tokens_ && tokenizer_->is_special(token)) return {};
  std::string_view bytes = tokenizer_->bytes(token);
  if (drop_space_ && !bytes.empty()) {
    drop_space_ = false;
    if (bytes.starts_with(' ')) bytes.remove_prefix(1);
  }
  std::string text;
  for (const char byte : bytes) {
    if (!held_.empty() && !continues(held_, byte)) text += finish();
    held_ += byte;
    const size_t length = character_length(held_[0]);
    if (length == 0) {
      text += finish();
    } else if (length == held_.size()) {
      text += held_;
      held_.clear();
    }
  }
  return text;
}

std::string Detokenizer::finish() {
  if (held_.empty()) return {};
  const size_t count = tokenizer_->decode_rules().replace_each_byte ? held_.size() : 1;
  held_.clear();
  std::string text;
  for (size_t i = 0; i < count; ++i) text += "\uFFFD";
  return text;
}

std::string decode(const Tokenizer& tokenizer, std::span<const TokenId> tokens,
                   const DecodeOptions& options) {
  Detokenizer detokenizer(tokenizer, options);
  std::string text;
  for (const TokenId token : tokens) text += detokenizer.push(token);
  return text + detokenizer.finish();
}

}  // namespace treadle
