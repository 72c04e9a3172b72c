#include "format/hub/cache.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <ranges>
#include <span>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "format/hub/progress.h"
#include "format/hub/settings.h"
#include "format/json_object.h"
#include "format/safetensors.h"

namespace treadle::hub {
namespace {

namespace fs = std::filesystem;

bool is_hash(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

bool is_sha256(std::string_view text) { return is_hash(text, 64); }

[[noreturn]] void fail_to_write(const fs::path& path) {
  fail("cannot write {}: {}", path.string(), std::strerror(errno));
}

OpenFile create(const fs::path& path, const char* mode) {
  fs::create_directories(path.parent_path());
  OpenFile file(std::fopen(path.c_str(), mode));
  if (!file) fail_to_write(path);
  return file;
}

/// Atomically replaces `path` with a file of `size` bytes: `content`, and then a hole.
void replace_file(const fs::path& path, std::string_view content, uint64_t size) {
  const fs::path temporary = fmt::format("{}.{}.incomplete", path.string(), getpid());
  const OpenFile stream = create(temporary, "w");
  if (std::fwrite(content.data(), 1, content.size(), stream.get()) != content.size() ||
      std::fflush(stream.get()) != 0) {
    fail_to_write(temporary);
  }
  fs::resize_file(temporary, size);
  fs::rename(temporary, path);
}

/// Saves metadata that the hub can supply again, so a failure is only logged.
void save_metadata(const fs::path& path, std::string_view content) {
  try {
    replace_file(path, content, content.size());
  } catch (const std::runtime_error& error) {
    spdlog::info("The next start will query the hub again: {}", error.what());
  }
}

fs::path partial_path(fs::path blob) { return blob += ".incomplete"; }

}  // namespace

bool is_commit(std::string_view text) { return is_hash(text, 40); }

ModelCache::ModelCache(const std::string& model) {
  const size_t slash = model.find('/');
  folder_ =
      cache_root() / fmt::format("models--{}--{}", model.substr(0, slash), model.substr(slash + 1));
}

std::optional<std::string> ModelCache::find_commit(const std::string& revision) const {
  if (is_commit(revision)) return revision;
  const fs::path ref = folder_ / "refs" / revision;
  if (!fs::is_regular_file(ref)) return std::nullopt;
  std::string commit = read_file(ref, 4096).substr(0, 40);
  if (!is_commit(commit)) return std::nullopt;
  return commit;
}

void ModelCache::save_commit(const std::string& revision, const std::string& commit) const {
  if (find_commit(revision) == commit) return;
  const fs::path ref = folder_ / "refs" / revision;
  const fs::path draft = folder_ / fmt::format("ref.{}.incomplete", getpid());
  const OpenFile file = create(draft, "w");
  if (std::fputs(commit.c_str(), file.get()) < 0 || std::fflush(file.get()) != 0) {
    fail_to_write(draft);
  }
  fs::create_directories(ref.parent_path());
  fs::rename(draft, ref);
}

fs::path ModelCache::snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

std::optional<std::vector<std::string>> ModelCache::read_listing(const std::string& commit) const {
  constexpr size_t kMaxListingBytes = size_t{16} << 20;
  if (const fs::path path = folder_ / ".listings" / commit; fs::exists(path)) {
    return read_file(path, kMaxListingBytes) | std::views::split('\n') |
           std::ranges::to<std::vector<std::string>>();
  }
  const fs::path tree = folder_ / "trees" / (commit + ".json");
  if (!fs::exists(tree)) return std::nullopt;
  return JsonObject::read(tree).object("files").keys();
}

void ModelCache::save_listing(const std::string& commit,
                              const std::vector<std::string>& names) const {
  save_metadata(folder_ / ".listings" / commit, fmt::format("{}", fmt::join(names, "\n")));
}

fs::path ModelCache::get_absence_marker(const std::string& commit, const std::string& name) const {
  return folder_ / ".no_exist" / commit / name;
}

void ModelCache::confirm_absence(const std::string& commit, const std::string& name) const {
  save_metadata(get_absence_marker(commit, name), "EntryNotFound\n");
}

bool ModelCache::is_absence_confirmed(const std::string& commit, const std::string& name) const {
  const fs::path marker = get_absence_marker(commit, name);
  return fs::exists(marker) && !fs::is_empty(marker);
}

fs::path ModelCache::header(const std::string& commit, const std::string& name) const {
  return folder_ / ".headers" / commit / name;
}

void ModelCache::save_header(const FileInfo& file, std::string_view start) const {
  replace_file(header(file.commit, file.name), start, file.size);
}

fs::path ModelCache::link_header_checkpoint(const std::string& commit,
                                            const std::vector<std::string>& names) const {
  for (const std::string& name : names) {
    const fs::path target = snapshot(commit) / name;
    if (!fs::exists(target)) continue;
    const fs::path path = header(commit, name);
    fs::create_directories(path.parent_path());
    if (symlink(target.lexically_relative(path.parent_path()).c_str(), path.c_str()) != 0 &&
        errno != EEXIST) {
      fail_to_write(path);
    }
  }
  const fs::path marker = header(commit, kHeadersOnlyMarkerFile);
  if (!fs::exists(marker)) create(marker, "w");
  return marker.parent_path();
}

fs::path ModelCache::blob(const FileInfo& file) const { return folder_ / "blobs" / file.etag; }

uint64_t ModelCache::missing_bytes(const FileInfo& file) const {
  if (fs::exists(blob(file))) return 0;
  std::error_code absent;
  const uint64_t present = fs::file_size(partial_path(blob(file)), absent);
  return absent || present > file.size ? file.size : file.size - present;
}

void ModelCache::require_space(uint64_t bytes) const {
  fs::create_directories(folder_);
  if (const uint64_t available = fs::space(folder_).available; available < bytes) {
    fail("the download needs {}, and {} has {} free; make room, or set HF_HOME to a larger disk",
         size_text(bytes), folder_.parent_path().string(), size_text(available));
  }
}

OpenFile ModelCache::lock(const FileInfo& file) const {
  const fs::path path =
      folder_.parent_path() / ".locks" / folder_.filename() / (file.etag + ".lock");
  OpenFile lock = create(path, "a");
  if (flock(fileno(lock.get()), LOCK_EX | LOCK_NB) == 0) return lock;
  spdlog::info("Waiting for another process that is downloading {}", file.name);
  while (flock(fileno(lock.get()), LOCK_EX) != 0) {
    if (errno != EINTR) fail("cannot lock {}: {}", path.string(), std::strerror(errno));
  }
  return lock;
}

void ModelCache::link(const FileInfo& file) const {
  const fs::path path = snapshot(file.commit) / file.name;
  if (fs::exists(path)) return;
  fs::create_directories(path.parent_path());
  fs::remove(path);                                        // A link whose blob was deleted.
  fs::remove(get_absence_marker(file.commit, file.name));  // huggingface_hub would trust it.
  fs::create_symlink(blob(file).lexically_relative(path.parent_path()), path);
}

PartialBlob::PartialBlob(fs::path blob, FileInfo file)
    : blob_(std::move(blob)),
      path_(partial_path(blob_)),
      file_(std::move(file)),
      stream_(create(path_, "ab")),
      digest_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  restart_digest();
  const File earlier(path_);
  if (earlier.size() > file_.size) {
    clear();
    return;
  }
  std::vector<std::byte> buffer(size_t{1} << 20);
  while (size_ < earlier.size()) {
    const auto part =
        std::span(buffer).first(std::min<size_t>(buffer.size(), earlier.size() - size_));
    earlier.read(size_, part);
    EVP_DigestUpdate(digest_.get(), part.data(), part.size());
    size_ += part.size();
  }
}

void PartialBlob::restart_digest() {
  const bool is_large = is_sha256(file_.etag);
  EVP_DigestInit_ex(digest_.get(), is_large ? EVP_sha256() : EVP_sha1(), nullptr);
  if (is_large) return;
  const std::string git_header = fmt::format("blob {}", file_.size);
  EVP_DigestUpdate(digest_.get(), git_header.c_str(), git_header.size() + 1);
}

void PartialBlob::check(bool written) const {
  if (!written) fail_to_write(path_);
}

void PartialBlob::append(std::string_view bytes) {
  check(std::fwrite(bytes.data(), 1, bytes.size(), stream_.get()) == bytes.size());
  EVP_DigestUpdate(digest_.get(), bytes.data(), bytes.size());
  size_ += bytes.size();
}

void PartialBlob::clear() {
  check(std::fflush(stream_.get()) == 0 && ftruncate(fileno(stream_.get()), 0) == 0);
  size_ = 0;
  restart_digest();
}

bool PartialBlob::finish() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  EVP_DigestFinal_ex(digest_.get(), digest.data(), &length);
  const auto hash = fmt::format("{:02x}", fmt::join(std::span(digest).first(length), ""));
  // A mirror may make up tags that are not hashes. Then only the size can be checked.
  const bool has_hash = is_sha256(file_.etag) || is_commit(file_.etag);
  if (size_ != file_.size || (has_hash && hash != file_.etag)) {
    clear();
    return false;
  }
  check(std::fflush(stream_.get()) == 0 && fsync(fileno(stream_.get())) == 0);
  fs::rename(path_, blob_);
  return true;
}

}  // namespace treadle::hub
