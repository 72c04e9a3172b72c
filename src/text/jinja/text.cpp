#include "text/jinja/text.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/limits.h"
#include "text/tags.h"

namespace treadle::jinja {
namespace {

[[noreturn]] void fail_too_long() {
  fail<InvalidArgument>("a string is longer than {} bytes", kMaxTextBytes);
}

}  // namespace

std::vector<TextRange> Text::request_ranges() const {
  std::vector<TextRange> ranges;
  ranges.reserve(ranges_.size());
  for (const auto [begin, end, origin] : ranges_) {
    ranges.push_back({begin, end, origin == Origin::literal});
  }
  return ranges;
}

Origin Text::origin_at(size_t offset) const {
  const auto range = first_range_past(offset);
  return range != ranges_.end() && range->begin <= offset ? range->origin : Origin::checkpoint;
}

void Text::append(std::string_view bytes, Origin origin) {
  if (bytes.size() > kMaxTextBytes - size()) fail_too_long();
  spend_bytes(bytes.size());
  if (origin != Origin::checkpoint) mark(size(), size() + bytes.size(), origin);
  bytes_ += bytes;
}

void Text::append(const Text& other, size_t begin, size_t end) {
  const size_t base = size();
  append(other.view().substr(begin, end - begin));
  for (auto range = other.first_range_past(begin);
       range != other.ranges_.end() && range->begin < end; ++range) {
    mark(base + std::max<size_t>(range->begin, begin) - begin,
         base + std::min<size_t>(range->end, end) - begin, range->origin);
  }
}

void Text::append_repeated(const Text& other, size_t count) {
  if (other.empty()) return;
  if (count > kMaxTextBytes / other.size()) fail_too_long();
  for (size_t i = 0; i < count; ++i) append(other);
}

Text Text::slice(size_t begin, size_t end) const {
  Text part;
  part.append(*this, begin, end);
  return part;
}

bool Text::matches_at(const Text& pattern, size_t offset) const {
  spend(pattern.size() / kBytesPerOperation);
  if (!view().substr(offset).starts_with(pattern.view())) return false;
  if (!pattern.ranges_.empty()) return true;
  for (auto range = first_range_past(offset);
       range != ranges_.end() && range->begin < offset + pattern.size(); ++range) {
    if (range->origin == Origin::literal) return !contains_chat_tag(pattern.view());
  }
  return true;
}

size_t Text::find_first(const Text& pattern, size_t begin, size_t end) const {
  const std::string_view bytes = view().substr(0, end);
  for (;;) {
    const size_t offset = bytes.find(pattern.view(), begin);
    spend_bytes(std::min(offset, bytes.size()) - begin);
    if (offset == kNotFound || matches_at(pattern, offset)) return offset;
    begin = offset + 1;
  }
}

size_t Text::find_last(const Text& pattern, size_t begin, size_t end) const {
  for (std::string_view bytes = view().substr(begin, end - begin);;) {
    const size_t offset = bytes.rfind(pattern.view());
    spend_bytes(offset == kNotFound ? bytes.size() : bytes.size() - offset);
    if (offset == kNotFound) return offset;
    if (matches_at(pattern, begin + offset)) return begin + offset;
    bytes = bytes.substr(0, offset + pattern.size() - 1);
  }
}

std::vector<OriginRange>::const_iterator Text::first_range_past(size_t offset) const {
  return std::ranges::upper_bound(ranges_, offset, {}, &OriginRange::end);
}

void Text::mark(size_t begin, size_t end, Origin origin) {
  if (begin == end) return;
  if (!ranges_.empty() && ranges_.back().end == begin && ranges_.back().origin == origin) {
    ranges_.back().end = end;
  } else {
    spend(1);
    ranges_.emplace_back(begin, end, origin);
  }
}

}  // namespace treadle::jinja
