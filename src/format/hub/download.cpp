#include "format/hub/download.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <future>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "format/hub/progress.h"
#include "format/safetensors.h"

namespace treadle::hub {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxConnections = 8;

/// The first bytes of a weight file, which include its header.
std::string read_header(RemoteModel& remote, const FileInfo& file, bool is_first_file) {
  if (file.name.ends_with(".gguf")) {
    // Only a first part holds a vocabulary, and the largest of those take about 16 MB.
    return remote.read_start(file, size_t{is_first_file ? 32U : 1U} << 20);
  }
  std::string prefix = remote.read_start(file, size_t{128} << 10);
  const size_t data_offset = get_safetensors_data_offset(prefix);
  if (data_offset > prefix.size()) return remote.read_start(file, data_offset);
  if (data_offset > 0) prefix.resize(data_offset);
  return prefix;
}

}  // namespace

bool is_hub_path(std::string_view path) {
  const auto is_plain = [](uint8_t byte) {
    return std::isalnum(byte) || byte == '-' || byte == '_' || byte == '.';
  };
  const auto is_word = [&](auto word) {
    return !word.empty() && word.front() != '.' && std::ranges::all_of(word, is_plain);
  };
  return !path.empty() && path.size() <= 200 &&
         std::ranges::all_of(std::views::split(path, '/'), is_word);
}

std::pair<std::string, std::vector<std::string>> fetch_listing(const std::string& model,
                                                               const std::string& revision) {
  auto [commit, names] = RemoteModel(model).list(revision);
  std::erase_if(names, [](const std::string& name) { return !is_hub_path(name); });
  if (names.empty()) fail("the hub lists no files for revision {:?}", revision);
  ModelCache(model).save_listing(commit, names);
  return {std::move(commit), std::move(names)};
}

Download::Download(std::string model, std::string commit)
    : model_(std::move(model)),
      commit_(std::move(commit)),
      cache_(model_),
      remote_(model_),
      listing_(cache_.read_listing(commit_)) {}

const std::optional<std::vector<std::string>>& Download::get_listing() {
  if (listing_ || std::exchange(is_listing_requested_, true)) return listing_;
  try {
    auto [commit, names] = fetch_listing(model_, commit_);
    if (commit == commit_) listing_ = std::move(names);
  } catch (const TransientError&) {
    throw;
  } catch (const Error& error) {
    spdlog::debug("{} has no file listing: {}", model_, error.what());  // A mirror without the API.
  }
  return listing_;
}

bool Download::has_file(const std::string& name) {
  if (fs::exists(cache_.snapshot(commit_) / name)) return true;
  if (cache_.is_absence_confirmed(commit_, name)) return false;
  if (const auto& listing = get_listing()) return std::ranges::contains(*listing, name);
  const auto file = remote_.describe(commit_, name);
  if (file) return true;
  if (file.error() == Absence::confirmed) {
    cache_.confirm_absence(commit_, name);
  } else {
    spdlog::warn("Assuming that {} has no {}: the endpoint answers HTTP 404 and lists no files",
                 model_, name);
  }
  return false;
}

void Download::fetch_optional_files(const std::vector<std::string>& names) {
  std::vector<std::string> missing_names;
  for (const std::string& name : names) {
    if (!fs::exists(cache_.snapshot(commit_) / name) && has_file(name))
      missing_names.push_back(name);
  }
  fetch_files(describe_files(missing_names));
}

FileInfo Download::describe_file(RemoteModel& remote, const std::string& name) const {
  const auto file =
      remote.describe(commit_, name, listing_ && std::ranges::contains(*listing_, name));
  if (!file) fail("the model has no {}; weights must be in safetensors or GGUF files", name);
  return *file;
}

std::vector<FileInfo> Download::describe_files(const std::vector<std::string>& names) {
  std::vector<FileInfo> files(names.size());
  run_in_parallel(names.size(), [&](RemoteModel& remote, size_t index) {
    files[index] = describe_file(remote, names[index]);
  });
  return files;
}

void Download::fetch_files(std::vector<FileInfo> files) {
  std::erase_if(files, [&](const FileInfo& file) {
    return fs::exists(cache_.snapshot(commit_) / file.name);
  });
  if (files.empty()) return;
  std::vector<uint64_t> reported_sizes;
  uint64_t total_bytes = 0;
  uint64_t cached_bytes = 0;
  for (const FileInfo& file : files) {
    total_bytes += file.size;
    cached_bytes += reported_sizes.emplace_back(file.size - cache_.missing_bytes(file));
  }
  cache_.require_space(total_bytes - cached_bytes);

  Progress progress(files.size() == 1 ? files.front().name : fmt::format("{} files", files.size()),
                    cached_bytes, total_bytes);
  run_in_parallel(files.size(), [&](RemoteModel& remote, size_t index) {
    const FileInfo& file = files[index];
    const OpenFile lock = cache_.lock(file);
    if (!fs::exists(cache_.blob(file))) {
      PartialBlob blob(cache_.blob(file), file);
      remote.download(file, blob, [&](uint64_t size) {
        progress.add_bytes(static_cast<int64_t>(size - std::exchange(reported_sizes[index], size)));
      });
    }
    cache_.link(file);
  });
}

void Download::fetch_headers(const std::vector<std::string>& names) {
  run_in_parallel(names.size(), [&](RemoteModel& remote, size_t index) {
    if (fs::exists(cache_.header(commit_, names[index]))) return;
    const FileInfo file = describe_file(remote, names[index]);
    cache_.save_header(file, read_header(remote, file, index == 0));
  });
}

void Download::run_in_parallel(size_t count,
                               const std::function<void(RemoteModel&, size_t)>& body) {
  std::atomic<size_t> next_index = 0;
  const auto run_worker = [&] {
    try {
      RemoteModel remote(model_);
      for (size_t index = next_index++; index < count; index = next_index++) body(remote, index);
    } catch (...) {
      next_index = count;
      throw;
    }
  };
  std::vector<std::future<void>> workers(std::min(count, kMaxConnections));
  for (std::future<void>& worker : workers) worker = std::async(std::launch::async, run_worker);
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace treadle::hub
