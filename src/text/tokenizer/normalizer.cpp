#include "text/tokenizer/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "text/tokenizer/unicode.h"

namespace treadle::tokenizer {
namespace {

/// Edits a text from left to right. A plain range that an edit touches grows to cover it.
class Editor {
 public:
  explicit Editor(MarkedText& marked) : marked_(marked) {}

  void replace(TextRange range, std::string_view content) {
    copy_until(range.begin);
    const size_t begin = edited_.size();
    edited_ += content;
    for (; bound_ < 2 * marked_.plain.size() && bound() < range.end; ++bound_) {
      bound() = bound_ % 2 == 0 ? begin : edited_.size();
    }
    done_ = range.end;
  }

  void finish() {
    copy_until(marked_.text.size());
    marked_.text = std::move(edited_);
  }

 private:
  /// The first begin or end of a plain range that has not been moved yet.
  size_t& bound() {
    TextRange& range = marked_.plain[bound_ / 2];
    return bound_ % 2 == 0 ? range.begin : range.end;
  }

  void copy_until(size_t end) {
    for (; bound_ < 2 * marked_.plain.size() && bound() <= end; ++bound_) {
      bound() = bound() - done_ + edited_.size();
    }
    edited_ += slice(marked_.text, {done_, end});
    done_ = end;
  }

  MarkedText& marked_;
  std::string edited_;
  size_t done_ = 0;
  size_t bound_ = 0;
};

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

/// utf8proc_map in three steps, because its own ordering of marks takes quadratic time.
std::string_view normalize(std::string_view text, utf8proc_option_t options,
                           std::vector<int32_t>& codes) {
  codes.clear();
  while (!text.empty()) {
    const Character character = first_character(text);
    text.remove_prefix(character.length);
    std::array<int32_t, 32> parts;  // The longest decomposition, U+FDFA's, has 18.
    const auto count =
        utf8proc_decompose_char(character.code, parts.data(), parts.size(), options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  const auto is_mark = [](int32_t code) { return combining_class(code) != 0; };
  for (auto end = codes.begin(); end != codes.end();) {
    const auto begin = std::find_if(end, codes.end(), is_mark);
    end = std::find_if_not(begin, codes.end(), is_mark);
    if (end - begin > 1) std::ranges::stable_sort(begin, end, {}, combining_class);
  }
  const auto count = std::ssize(codes);
  codes.push_back(0);  // Room for the terminator: the UTF-8 is written over the code points.
  const size_t length = utf8proc_reencode(codes.data(), count, options);
  return {reinterpret_cast<const char*>(codes.data()), length};
}

bool is_ascii(char byte) { return (byte & 0x80) == 0; }

}  // namespace

Normalizer unicode_normalizer(NormalForm form) {
  const bool composed = form == NormalForm::nfc || form == NormalForm::nfkc;
  const bool compatible = form == NormalForm::nfkc || form == NormalForm::nfkd;
  const int flags = UTF8PROC_STABLE | (composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                    (compatible ? UTF8PROC_COMPAT : 0);
  return [options = static_cast<utf8proc_option_t>(flags)](MarkedText& marked) {
    const std::string_view text = marked.text;
    Editor editor(marked);
    std::vector<int32_t> codes;
    // ASCII is normal in every form and never joins what precedes it, so only the runs of other
    // characters need work, each with the character before it.
    for (auto end = text.begin();;) {
      const auto begin = std::find_if_not(end, text.end(), is_ascii);
      if (begin == text.end()) break;
      end = std::find_if(begin, text.end(), is_ascii);
      const std::string_view run(begin == text.begin() ? begin : begin - 1, end);
      const std::string_view normal = normalize(run, options, codes);
      if (normal == run) continue;
      const size_t same = std::ranges::mismatch(run, normal).in1 - run.begin();
      const size_t offset = run.data() - text.data();
      editor.replace({offset + same, offset + run.size()}, normal.substr(same));
    }
    editor.finish();
  };
}

Normalizer prepend_normalizer(std::string prefix) {
  return [prefix = std::move(prefix)](MarkedText& marked) {
    if (marked.text.empty()) return;
    Editor editor(marked);
    editor.replace({0, 0}, prefix);
    editor.finish();
  };
}

Normalizer replace_normalizer(Regex pattern, std::string content) {
  return [pattern = std::move(pattern), content = std::move(content)](MarkedText& marked) {
    Editor editor(marked);
    for (size_t done = 0; const auto match = pattern.find(marked.text, done); done = match->end) {
      editor.replace(*match, content);
    }
    editor.finish();
  };
}

}  // namespace treadle::tokenizer
