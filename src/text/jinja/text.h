#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/unicode.h"
#include "text/tokenizer.h"

namespace treadle::jinja {

enum class Origin : uint8_t {
  checkpoint,
  request,
  /// From the request, and a chat tag in it is ordinary text: for the tokenizer, and for a template
  /// that searches for that tag.
  literal,
  /// The placeholder after the content that the model is to continue.
  continuation,
};

inline constexpr size_t kNotFound = std::string_view::npos;

/// Bytes [begin, end) of a Text.
struct OriginRange {
  uint32_t begin = 0;
  uint32_t end = 0;
  Origin origin = Origin::request;
};

/// A string that knows which of its bytes came from a request. Whatever is made from such a byte
/// (a copy, an escape, another case) is from the request too, so it never spells a control token.
class Text {
 public:
  Text() = default;
  explicit Text(std::string_view bytes, Origin origin = Origin::checkpoint) {
    append(bytes, origin);
  }

  std::string_view view() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  bool empty() const { return bytes_.empty(); }
  /// The bytes that are not from the checkpoint. Sorted; ranges that touch differ in origin.
  const std::vector<OriginRange>& origin_ranges() const { return ranges_; }
  /// `origin_ranges()` in the form of `EncodeOptions::plain`.
  std::vector<TextRange> request_ranges() const;
  Origin origin_at(size_t offset) const;
  /// The request, if any byte is from it.
  Origin origin() const { return ranges_.empty() ? Origin::checkpoint : Origin::request; }

  /// These throw InvalidArgument past kMaxTextBytes. `other` must be another object.
  void append(std::string_view bytes, Origin origin = Origin::checkpoint);
  void append(const Text& other) { append(other, 0, other.size()); }
  void append(const Text& other, size_t begin, size_t end);
  void append_repeated(const Text& other, size_t count);

  /// Appends `other`, with each character for which `rewrite(code)` is not empty replaced by that.
  template <class Rewrite>
  void append_rewritten(const Text& other, Rewrite rewrite) {
    size_t copied = 0;
    for (size_t at = 0; at < other.size();) {
      const Character character = character_at(other.view(), at);
      if (const std::string replacement = rewrite(character.code); !replacement.empty()) {
        append(other, copied, at);
        append(replacement, other.origin_at(at));
        copied = at + character.size;
      }
      at += character.size;
    }
    append(other, copied, other.size());
  }

  /// Bytes [begin, end).
  Text slice(size_t begin, size_t end) const;

  /// Whether `pattern` occurs at `offset`. A chat tag from the checkpoint never matches bytes of
  /// `Origin::literal`.
  bool matches_at(const Text& pattern, size_t offset) const;
  /// The offset of the first or last match of `pattern` within bytes [begin, end), or kNotFound.
  size_t find_first(const Text& pattern, size_t begin = 0, size_t end = SIZE_MAX) const;
  size_t find_last(const Text& pattern, size_t begin = 0, size_t end = SIZE_MAX) const;

 private:
  std::vector<OriginRange>::const_iterator first_range_past(size_t offset) const;
  void mark(size_t begin, size_t end, Origin origin);

  std::string bytes_;
  std::vector<OriginRange> ranges_;
};

}  // namespace treadle::jinja
