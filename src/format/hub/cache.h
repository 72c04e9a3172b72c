#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

struct evp_md_ctx_st;

namespace treadle::hub {

/// A file as the hub describes it.
struct FileInfo {
  std::string name;
  std::string commit;
  std::string etag;  ///< The SHA-256 of a large file, or the Git hash of a small one.
  uint64_t size = 0;
};

bool is_commit(std::string_view text);

struct FileCloser {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using OpenFile = std::unique_ptr<std::FILE, FileCloser>;

/// One model's part of the cache, laid out as huggingface_hub does it:
///
///   models--OWNER--NAME/blobs/ETAG              whole files; ETAG.incomplete until they are
///   models--OWNER--NAME/snapshots/COMMIT/FILE   a link to a blob
///   models--OWNER--NAME/refs/REVISION           a commit
///   models--OWNER--NAME/.no_exist/COMMIT/FILE   says that the commit has no such file
///   models--OWNER--NAME/trees/COMMIT.json       lists the commit's files (only read here)
///   models--OWNER--NAME/.listings/COMMIT        lists the commit's files, one per line
///   models--OWNER--NAME/.headers/COMMIT/FILE    the start of a weight file, and then a hole
///   .locks/models--OWNER--NAME/ETAG.lock        held while a blob is written
class ModelCache {
 public:
  explicit ModelCache(const std::string& model);

  std::optional<std::string> find_commit(const std::string& revision) const;
  void save_commit(const std::string& revision, const std::string& commit) const;

  std::filesystem::path snapshot(const std::string& commit) const;
  /// The names of the commit's files, if Treadle or huggingface_hub has cached them.
  std::optional<std::vector<std::string>> read_listing(const std::string& commit) const;
  /// `save_listing` and `confirm_absence` have no effect on a read-only cache.
  void save_listing(const std::string& commit, const std::vector<std::string>& names) const;
  void confirm_absence(const std::string& commit, const std::string& name) const;
  /// An empty marker in .no_exist does not count: it may record a mirror's transient HTTP 404.
  bool is_absence_confirmed(const std::string& commit, const std::string& name) const;

  /// A stand-in that has the file's size, so that its header can be checked without its weights.
  std::filesystem::path header(const std::string& commit, const std::string& name) const;
  void save_header(const FileInfo& file, std::string_view start) const;
  /// Links those of `names` that the snapshot has beside the saved headers, so that their directory
  /// opens as a checkpoint, and returns that directory.
  std::filesystem::path link_header_checkpoint(const std::string& commit,
                                               const std::vector<std::string>& names) const;

  std::filesystem::path blob(const FileInfo& file) const;
  uint64_t missing_bytes(const FileInfo& file) const;
  /// Throws unless the disk has room for `bytes` more.
  void require_space(uint64_t bytes) const;
  /// Waits for any other process that is writing the blob. Closing the file releases the lock.
  OpenFile lock(const FileInfo& file) const;
  void link(const FileInfo& file) const;

 private:
  std::filesystem::path get_absence_marker(const std::string& commit,
                                           const std::string& name) const;

  std::filesystem::path folder_;
};

/// A blob being written, which starts from what an earlier attempt left. Hold its lock.
class PartialBlob {
 public:
  PartialBlob(std::filesystem::path blob, FileInfo file);

  uint64_t size() const { return size_; }
  void append(std::string_view bytes);
  void clear();
  /// Gives the blob its name if its size and hash are right. Otherwise clears it and returns false.
  bool finish();

 private:
  void restart_digest();
  void check(bool written) const;

  std::filesystem::path blob_;
  std::filesystem::path path_;
  FileInfo file_;
  OpenFile stream_;
  std::shared_ptr<evp_md_ctx_st> digest_;
  uint64_t size_ = 0;
};

}  // namespace treadle::hub
