#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "batch_identity.h"
#include "batch_input.h"

namespace treadle {

/// A batch's output, which is also its journal. A record's id is `batch_req_NUMBER_HASH_IDENTITY`:
/// the request's number from 1, its `RequestKey::line_hash` and the `RunIdentity`. A legacy id,
/// which must resume in every release, has the `legacy_line_hash` and no identity.
class ResultFile {
 public:
  /// Creates and locks the file, or resumes it: an incomplete last record is dropped, and the
  /// records of edited lines and of failed requests are moved to PATH.superseded. A file that is
  /// in use, or has results of another input or run identity, is rejected unmodified. `requests`
  /// and `flags` must outlive it.
  ResultFile(std::filesystem::path path, std::span<const RequestKey> requests,
             const ModelFlags& flags);

  size_t total() const { return done_.size(); }
  size_t done() const { return done_count_; }
  bool has(size_t request) const { return done_[request]; }

  /// Computed on first use. A new output therefore does not download the checkpoint before
  /// `load_model` has checked that it is supported.
  const RunIdentity& get_identity();
  /// `members` is the JSON of all that follows the id.
  void add(size_t request, std::string_view members);
  /// Waits until the records are on the disk.
  void sync() const { get_current_file().sync(); }

 private:
  /// An owned file descriptor. Its errors name the path.
  class OutputFile {
   public:
    /// Throws with `errno` if `descriptor` is negative.
    OutputFile(int descriptor, std::filesystem::path path);
    OutputFile(const OutputFile&) = delete;
    OutputFile& operator=(const OutputFile&) = delete;
    ~OutputFile();

    void lock() const;
    void write(std::string_view bytes) const;
    void truncate(uint64_t size) const;
    void sync() const;

   private:
    void check_result(bool succeeded) const;

    int descriptor_;
    std::filesystem::path path_;
  };

  struct ByteRange {
    uint64_t begin = 0;
    uint64_t end = 0;
  };

  void resume();
  void mark_done(size_t request);
  void move_superseded(std::span<const ByteRange> records, uint64_t retained_end);
  const OutputFile& get_current_file() const { return replacement_ ? *replacement_ : file_; }

  std::filesystem::path path_;
  std::span<const RequestKey> requests_;
  const ModelFlags& flags_;
  std::optional<RunIdentity> identity_;
  std::vector<bool> done_;
  size_t done_count_ = 0;
  OutputFile file_;  ///< Stays locked when replaced, for a process that opened it just before.
  std::optional<OutputFile> replacement_;
};

}  // namespace treadle
