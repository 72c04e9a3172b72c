#include "format/hub/remote.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <thread>
#include <utility>
#include <vector>

#include "base/error.h"
#include "format/hub/settings.h"
#include "format/json_object.h"

namespace treadle::hub {
namespace {

constexpr int kMaxRedirects = 10;
constexpr int kMaxRetries = 3;
constexpr int kConnectTimeoutSeconds = 10;
constexpr std::chrono::seconds kMaxRetryDelay{600};
constexpr uint64_t kMaxFileBytes = uint64_t{1} << 50;

std::string parse_etag(std::string etag, const std::string& name) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  const auto is_safe = [](uint8_t byte) { return std::isalnum(byte) || byte == '-'; };
  if (etag.empty() || etag.size() > 128 || !std::ranges::all_of(etag, is_safe)) {
    fail("expected a hash as the hub's ETag for {}, found {:.80?}", name, etag);
  }
  return etag;
}

uint64_t parse_size(const std::string& text, const std::string& name) {
  uint64_t size = UINT64_MAX;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, size).ptr != end || size > kMaxFileBytes) {
    fail("expected the size of {} from the hub, found {:.80?}", name, text);
  }
  return size;
}

/// Waits before the next attempt, or throws if `failure_count` or the requested delay is too large.
void wait_before_retry(const TransientError& error, int failure_count) {
  if (failure_count > kMaxRetries) throw TransientError(error.what());
  const std::chrono::seconds delay = error.get_retry_delay();
  if (delay > kMaxRetryDelay) {
    fail<TransientError>("{}, and asks for a retry in {} s, which exceeds the limit of {} s",
                         error.what(), delay.count(), kMaxRetryDelay.count());
  }
  if (delay.count() > 0) spdlog::info("Retrying in {} s: {}", delay.count(), error.what());
  std::this_thread::sleep_for(delay + std::chrono::milliseconds(125 << failure_count));
}

/// Calls `attempt` until it throws no TransientError, or has done so too often.
auto retry(const auto& attempt) {
  for (int failure_count = 1;; ++failure_count) {
    try {
      return attempt();
    } catch (const TransientError& error) {
      wait_before_retry(error, failure_count);
    }
  }
}

}  // namespace

RemoteModel::RemoteModel(std::string model)
    : model_(std::move(model)),
      token_(access_token()),
      http_(kConnectTimeoutSeconds, read_timeout_seconds()) {}

Url RemoteModel::url_of(const std::string& revision, const std::string& name) const {
  return Url::parse(
      fmt::format("{}/{}/resolve/{}/{}", endpoint(), model_, percent_encode(revision), name));
}

Response RemoteModel::request(const char* method, Url url, uint64_t first_byte,
                              const std::function<bool(const Response&)>& is_final) {
  const std::string hub = url.origin();
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    std::map<std::string, std::string> headers{{"Accept-Encoding", "identity"},
                                               {"User-Agent", "treadle"}};
    if (first_byte > 0) headers["Range"] = fmt::format("bytes={}-", first_byte);
    if (!token_.empty() && url.origin() == hub) headers["Authorization"] = "Bearer " + token_;
    Response response = http_.send(method, url, headers);
    if (is_final(response) || !response.is_redirect()) return response;
    const Url next = url.follow(response.header("Location"));
    if (url.scheme == "https" && next.scheme != "https") {
      fail("{} redirects to {:?}, which is not encrypted", url.origin(), next.origin());
    }
    url = next;
  }
  fail("{} redirects more than {} times", hub, kMaxRedirects);
}

void RemoteModel::refuse(const Response& response, const std::string& name) const {
  const int status = response.status;
  const std::string code = response.header("X-Error-Code");
  const char* advice = token_.empty() ? "set HF_TOKEN" : "check that your token may read it";
  if (code == "RevisionNotFound")
    fail("the hub has no such revision of this model (HTTP {})", status);
  if (code == "GatedRepo" || status == 403) {
    fail(
        "the hub refuses access (HTTP {}); if the model is gated, accept its terms at {}/{} and {}",
        status, endpoint(), model_, advice);
  }
  if (code == "RepoNotFound" || status == 401) {
    fail(
        "there is no such folder, and the hub shows no such model (HTTP {}); check the name, or "
        "if the model is private, {}",
        status, advice);
  }
  const std::string message = fmt::format("the hub answers HTTP {} for {}", status, name);
  if (status == 408 || status == 429 || status >= 500) {
    throw TransientError(message, response.get_retry_delay());
  }
  throw Error(message);
}

std::expected<FileInfo, Absence> RemoteModel::describe_once(const std::string& revision,
                                                            const std::string& name) {
  // The hub describes a file in its redirect to wherever the bytes are stored.
  std::string commit;
  std::string etag;
  std::string size;
  const Response response = request("HEAD", url_of(revision, name), 0, [&](const Response& hop) {
    if (commit.empty()) commit = hop.header("X-Repo-Commit");
    if (etag.empty()) etag = hop.header("X-Linked-Etag");
    if (size.empty()) size = hop.header("X-Linked-Size");
    return !etag.empty() && !size.empty();
  });
  const std::string code = response.header("X-Error-Code");
  if (response.status == 404 && (code.empty() || code == "EntryNotFound")) {
    return std::unexpected(code.empty() ? Absence::unconfirmed : Absence::confirmed);
  }
  if (response.status != 200 && !response.is_redirect()) refuse(response, name);
  if (!is_commit(commit)) {
    fail("expected a commit hash for {} from {}, found {:.80?}", name, endpoint(), commit);
  }
  return FileInfo{
      .name = name,
      .commit = is_commit(revision) ? revision : commit,
      .etag = parse_etag(etag.empty() ? response.header("ETag") : etag, name),
      .size = parse_size(size.empty() ? response.header("Content-Length") : size, name),
  };
}

std::expected<FileInfo, Absence> RemoteModel::describe(const std::string& revision,
                                                       const std::string& name, bool is_listed) {
  return retry([&] {
    auto file = describe_once(revision, name);
    if (!file && is_listed)
      fail<TransientError>("the hub lists {}, but answers HTTP 404 for it", name);
    return file;
  });
}

std::string RemoteModel::get(const Url& url, const std::string& name, size_t limit) {
  const Response response = request("GET", url, 0, [](const Response&) { return false; });
  if (response.status != 200) refuse(response, name);
  std::string body;
  std::vector<char> buffer(size_t{1} << 16);
  for (size_t count = 1; count > 0 && body.size() < limit;) {
    count = response.read({buffer.data(), std::min(buffer.size(), limit - body.size())});
    body.append(buffer.data(), count);
  }
  return body;
}

std::pair<std::string, std::vector<std::string>> RemoteModel::list(const std::string& revision) {
  const std::string name = "the list of files";
  const Url url = Url::parse(
      fmt::format("{}/api/models/{}/revision/{}", endpoint(), model_, percent_encode(revision)));
  const JsonObject reply =
      JsonObject::parse(retry([&] { return get(url, name, size_t{16} << 20); }), name);
  if (!is_commit(reply.text("sha"))) reply.refuse("sha", "a commit hash");
  std::vector<std::string> files;
  for (const JsonObject& file : reply.objects("siblings")) files.push_back(file.text("rfilename"));
  return {reply.text("sha"), std::move(files)};
}

std::string RemoteModel::read_start(const FileInfo& file, size_t limit) {
  limit = std::min<uint64_t>(limit, file.size);
  return retry([&] {
    std::string start = get(url_of(file.commit, file.name), file.name, limit);
    if (start.size() < limit)
      fail<TransientError>("{} broke off at byte {}", file.name, start.size());
    return start;
  });
}

/// Appends the rest of the file to `blob`, or as much as arrives before it throws.
void RemoteModel::receive(const FileInfo& file, PartialBlob& blob,
                          const SizeCallback& report_size) {
  if (blob.size() == file.size) return;
  const Response response = request("GET", url_of(file.commit, file.name), blob.size(),
                                    [](const Response&) { return false; });
  if (response.status == 200) {
    blob.clear();  // The server ignores ranges.
  } else if (response.status != 206) {
    refuse(response, file.name);
  } else if (!response.header("Content-Range").starts_with(fmt::format("bytes {}-", blob.size()))) {
    blob.clear();
    fail<TransientError>("the hub sent the wrong part of {}", file.name);
  }
  std::vector<char> buffer(size_t{1} << 20);
  while (blob.size() < file.size) {
    const size_t count =
        response.read({buffer.data(), std::min<size_t>(buffer.size(), file.size - blob.size())});
    if (count == 0) {
      fail<TransientError>("{} broke off at byte {} of {}; run the command again to resume",
                           file.name, blob.size(), file.size);
    }
    blob.append({buffer.data(), count});
    report_size(blob.size());
  }
}

void RemoteModel::download(const FileInfo& file, PartialBlob& blob,
                           const SizeCallback& report_size) {
  bool suspect_start = blob.size() > 0;  // What an earlier run left may be damaged.
  uint64_t furthest = blob.size();
  for (int failures = 1;; ++failures) {
    try {
      receive(file, blob, report_size);
    } catch (const TransientError& error) {
      if (blob.size() > furthest) failures = 0;
      furthest = std::max(furthest, blob.size());
      wait_before_retry(error, failures);
      continue;
    }
    if (blob.finish()) return;
    if (!std::exchange(suspect_start, false)) {
      fail("{} arrived damaged: its hash is not {}", file.name, file.etag);
    }
    furthest = 0;
  }
}

}  // namespace treadle::hub
