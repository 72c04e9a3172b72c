#include "batch_input.h"

#include <algorithm>
#include <boost/locale/encoding_utf.hpp>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "base/error.h"
#include "base/file.h"
#include "batch_identity.h"
#include "server/http.h"
#include "server/json_body.h"

namespace treadle {
namespace {

/// A lone surrogate gives a byte that is not UTF-8, and so becomes its line's error.
std::string to_utf8(const std::u16string& units) {
  namespace conv = boost::locale::conv;
  try {
    return conv::utf_to_utf<char>(units, conv::stop);
  } catch (const conv::conversion_error&) {
    return "\xFF";
  }
}

bool starts_array_of_objects(std::string_view line) {
  const size_t element_index = line.find_first_not_of(" \t\r", 1);
  return line.starts_with('[') && (element_index == line.npos || line[element_index] == '{');
}

uint64_t hash_custom_id(std::string_view line) {
  try {
    return hash_bytes(Fields(parse_body(line)).text("custom_id"));
  } catch (const InvalidArgument&) {
    return hash_bytes(line, /*seed=*/1);  // The line gets its error record when it is run.
  }
}

}  // namespace

LineReader::LineReader(const std::filesystem::path& path, size_t limit) : limit_(limit) {
  const File file(path);
  const std::string start = file.read_text(0, std::min<size_t>(file.size(), 3));
  if (start.starts_with("\xFF\xFE")) encoding_ = Encoding::utf16_little;
  if (start.starts_with("\xFE\xFF")) encoding_ = Encoding::utf16_big;
  const uint64_t text_offset = is_utf16() ? 2 : start == "\xEF\xBB\xBF" ? 3 : 0;
  if (!file_.open(path, std::ios::in | std::ios::binary)) fail("cannot read {}", path.string());
  seek_to(text_offset);
  for (int unit = next_unit(); unit != EOF; unit = next_unit()) {
    if (unit == '\r' || unit == '\n') terminator_ = static_cast<char>(unit);
    if (unit == '\n') break;
  }
  seek_to(text_offset);
}

void LineReader::seek_to(uint64_t offset) {
  bytes_ = offset;
  file_.pubseekpos(static_cast<std::streamoff>(offset));
}

int LineReader::next_unit() {
  const int first = file_.sbumpc();
  bytes_ += is_utf16() ? 2 : 1;
  if (!is_utf16()) return first;
  const int second = file_.sbumpc();
  if (second == EOF) return EOF;
  return encoding_ == Encoding::utf16_big ? first << 8 | second : second << 8 | first;
}

std::optional<LineReader::Line> LineReader::next() {
  constexpr std::string_view kSpace = " \t\r";
  while (file_.sgetc() != EOF) {
    Line line{.number = ++lines_, .offset = bytes_};
    std::u16string units;
    int unit = next_unit();
    for (; unit != EOF && unit != terminator_; unit = next_unit()) {
      if (line.text.size() + units.size() >= limit_) {
        line.cut = true;
      } else if (is_utf16()) {
        units += static_cast<char16_t>(unit);
      } else {
        line.text += static_cast<char>(unit);
      }
    }
    line.text += to_utf8(units);
    line.cut |= line.text.size() > limit_;
    line.ended = unit == terminator_;
    if (line.ended) ended_bytes_ = bytes_;
    line.text.erase(line.text.find_last_not_of(kSpace) + 1);
    line.text.erase(0, line.text.find_first_not_of(kSpace));
    if (!line.text.empty() || line.cut) return line;
  }
  return std::nullopt;
}

std::vector<RequestKey> index_requests(const std::filesystem::path& path,
                                       std::string_view model_name) {
  const auto reject_layout = [&](std::string_view layout, std::string_view jq_filter) {
    fail(
        "{} is {}, but JSON Lines is required, with one request per line; `jq -c '{}'` converts it",
        path.string(), layout, jq_filter);
  };
  const uint64_t legacy_seed = hash_bytes(model_name);
  std::vector<RequestKey> requests;
  std::unordered_map<uint64_t, uint64_t> custom_id_counts;
  bool starts_with_array = false;
  for (LineReader reader(path, kMaxBodyBytes); const auto line = reader.next();) {
    if (requests.empty()) {
      if (line->text == "{") reject_layout("indented JSON", ".");
      starts_with_array = starts_array_of_objects(line->text);
      if (starts_with_array && !line->text.ends_with(']')) reject_layout("a JSON array", ".[]");
    }
    RequestKey key{.custom_id_hash = hash_custom_id(line->text),
                   .legacy_line_hash = hash_bytes(line->text, legacy_seed)};
    key.duplicate_index = custom_id_counts[key.custom_id_hash]++;
    key.line_hash = hash_bytes(line->text, key.duplicate_index);
    requests.push_back(key);
  }
  // A one-line array that other lines follow is only a bad line.
  if (starts_with_array && requests.size() == 1) reject_layout("a JSON array", ".[]");
  return requests;
}

}  // namespace treadle
