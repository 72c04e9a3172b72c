#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace treadle {

/// The lines of a regular file that are not blank, as UTF-8, whichever editor saved it.
class LineReader {
 public:
  struct Line {
    std::string text;     ///< Trimmed, and cut to the reader's limit.
    uint64_t number = 0;  ///< From 1, counting blank lines too.
    bool cut = false;
    bool ended = false;   ///< By a newline, and not by the end of the file.
    uint64_t offset = 0;  ///< In bytes from the start of the file.
  };

  LineReader(const std::filesystem::path& path, size_t limit);

  std::optional<Line> next();
  /// Whether UTF-8 lines that end in LF can be appended to the file.
  bool is_appendable() const { return !is_utf16() && terminator_ == '\n'; }
  /// Just past the last newline read.
  uint64_t ended_bytes() const { return ended_bytes_; }

 private:
  enum class Encoding { utf8, utf16_little, utf16_big };

  bool is_utf16() const { return encoding_ != Encoding::utf8; }
  int next_unit();
  void seek_to(uint64_t offset);

  std::filebuf file_;
  size_t limit_;
  Encoding encoding_ = Encoding::utf8;
  char terminator_ = '\n';  ///< CR if the file has a CR and no LF. Otherwise CR is JSON whitespace.
  uint64_t lines_ = 0;
  uint64_t bytes_ = 0;
  uint64_t ended_bytes_ = 0;
};

/// What identifies a non-blank input line, wherever it is in the file.
struct RequestKey {
  uint64_t custom_id_hash = 0;    ///< Of the whole line, if it has no valid `custom_id`.
  uint64_t duplicate_index = 0;   ///< The number of earlier lines with the same `custom_id_hash`.
  uint64_t line_hash = 0;         ///< Seeded with `duplicate_index`, so it is unique in the file.
  uint64_t legacy_line_hash = 0;  ///< Seeded with MODEL, for records that have no run identity.
};

/// Returns the key of each request in a batch input. Throws if the file is not JSON Lines.
std::vector<RequestKey> index_requests(const std::filesystem::path& path,
                                       std::string_view model_name);

}  // namespace treadle
