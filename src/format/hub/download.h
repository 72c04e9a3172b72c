#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "format/hub/cache.h"
#include "format/hub/remote.h"

namespace treadle::hub {

/// Words of letters, digits, '-', '_' and '.', joined by slashes. None begins with a dot.
bool is_hub_path(std::string_view path);

/// Fetches the commit that `revision` names and the list of its files, caches the list, and returns
/// both. Names that are not hub paths are dropped.
std::pair<std::string, std::vector<std::string>> fetch_listing(const std::string& model,
                                                               const std::string& revision);

/// Downloads files of one commit of a model into the cache.
class Download {
 public:
  Download(std::string model, std::string commit);

  /// Whether the commit has the file. Throws if the hub cannot be reached and the cache cannot
  /// tell.
  bool has_file(const std::string& name);
  /// Downloads, in parallel, those of `names` that the commit has and the cache lacks.
  void fetch_optional_files(const std::vector<std::string>& names);

  /// Throws if the commit lacks one of `names`.
  std::vector<FileInfo> describe_files(const std::vector<std::string>& names);
  /// Downloads in parallel, with one progress line.
  void fetch_files(std::vector<FileInfo> files);
  /// Saves the header of each weight file in `names`, at `ModelCache::header`.
  void fetch_headers(const std::vector<std::string>& names);

 private:
  /// Fetches the commit's listing on first use. Empty if the endpoint provides none.
  const std::optional<std::vector<std::string>>& get_listing();
  /// Calls `body(remote, index)` for each index below `count`, on several threads. After a call
  /// throws, no further one begins, and the exception is rethrown when the running ones end.
  void run_in_parallel(size_t count, const std::function<void(RemoteModel&, size_t)>& body);
  FileInfo describe_file(RemoteModel& remote, const std::string& name) const;

  std::string model_;
  std::string commit_;
  ModelCache cache_;
  RemoteModel remote_;
  std::optional<std::vector<std::string>> listing_;
  bool is_listing_requested_ = false;
};

}  // namespace treadle::hub
