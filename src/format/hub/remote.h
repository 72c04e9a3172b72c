#pragma once

#include <expected>
#include <functional>
#include <string>
#include <vector>

#include "format/hub/cache.h"
#include "format/hub/http.h"

namespace treadle::hub {

/// Why a request for a file got HTTP 404.
enum class Absence {
  confirmed,    ///< The response says that the commit has no such file.
  unconfirmed,  ///< It gives no reason: a mirror or proxy may have failed to get the file.
};

/// One model on the hub. Transient failures are retried. Not thread-safe.
class RemoteModel {
 public:
  /// Receives the number of bytes of a file that are on disk.
  using SizeCallback = std::function<void(uint64_t byte_count)>;

  explicit RemoteModel(std::string model);

  /// What it returns is safe to use in paths. If `is_listed`, the file is known to exist, and
  /// HTTP 404 is a transient failure.
  std::expected<FileInfo, Absence> describe(const std::string& revision, const std::string& name,
                                            bool is_listed = false);
  /// The commit that `revision` names, and the names of its files, which may be any text.
  std::pair<std::string, std::vector<std::string>> list(const std::string& revision);
  /// The first bytes of a file, up to `limit`.
  std::string read_start(const FileInfo& file, size_t limit);
  /// Completes, checks and names `blob`.
  void download(const FileInfo& file, PartialBlob& blob, const SizeCallback& report_size);

 private:
  Url url_of(const std::string& revision, const std::string& name) const;
  /// Follows redirects until `is_final` accepts a reply.
  Response request(const char* method, Url url, uint64_t first_byte,
                   const std::function<bool(const Response&)>& is_final);
  std::expected<FileInfo, Absence> describe_once(const std::string& revision,
                                                 const std::string& name);
  /// A reply's body, up to `limit` bytes. `name` is for errors.
  std::string get(const Url& url, const std::string& name, size_t limit);
  void receive(const FileInfo& file, PartialBlob& blob, const SizeCallback& report_size);
  [[noreturn]] void refuse(const Response& response, const std::string& name) const;

  std::string model_;
  std::string token_;
  HttpClient http_;
};

}  // namespace treadle::hub
