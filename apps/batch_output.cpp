#include "batch_output.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <map>
#include <nlohmann/json.hpp>
#include <system_error>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/terminal.h"

namespace treadle {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRecordPrefix = R"({"id":"batch_req_)";
/// Covers the id of a record.
constexpr size_t kMaxHeadBytes = 512;

struct RecordId {
  size_t request = 0;
  uint64_t line_hash = 0;
  std::string_view identity;  ///< Empty in a legacy id.
};

std::optional<RecordId> parse_record_id(std::string_view record) {
  const size_t end_index = record.find('"', kRecordPrefix.size());
  if (!record.starts_with(kRecordPrefix) || end_index == record.npos) return std::nullopt;
  const char* const end = record.data() + end_index;
  size_t number = 0;
  const char* next = std::from_chars(record.data() + kRecordPrefix.size(), end, number).ptr;
  if (number == 0 || *next != '_') return std::nullopt;
  RecordId id{.request = number - 1};
  const char* const hash_begin = next + 1;
  next = std::from_chars(hash_begin, end, id.line_hash, 16).ptr;
  if (next - hash_begin != 16 || (next != end && *next != '_')) return std::nullopt;
  if (next != end) id.identity = {next + 1, end};
  return id;
}

/// Whether `text` is a record whose write was interrupted before the end of its id.
bool is_incomplete_id(std::string_view text) {
  return kRecordPrefix.starts_with(text) ||
         (text.starts_with(kRecordPrefix) && !text.substr(kRecordPrefix.size()).contains('"'));
}

struct RecordSummary {
  bool is_error = false;
  bool is_retryable = false;  ///< The server returned the error, so flags or load can affect it.
  std::string custom_id;      ///< Only if it is not an error.
};

/// Absent if `record` is not a complete record.
std::optional<RecordSummary> summarize_record(std::string_view record) {
  try {
    // Two tokens can have one name, so log-probabilities can have duplicate keys.
    const auto json = nlohmann::json::parse(record);
    if (!json.at("error").is_null()) {
      return RecordSummary{.is_error = true, .is_retryable = !json.at("response").is_null()};
    }
    return RecordSummary{.custom_id = json.at("custom_id").get<std::string>()};
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

/// Whether bytes [begin, end) of `file` are a record whose request is to be run again.
bool is_retryable(const File& file, uint64_t begin, uint64_t end) {
  // Avoids parsing the successful records, which can be large.
  constexpr std::string_view kSuccessSuffix = "\"error\":null}\n";
  if (file.read_text(end - kSuccessSuffix.size(), kSuccessSuffix.size()) == kSuccessSuffix) {
    return false;
  }
  const auto summary = summarize_record(file.read_text(begin, end - begin));
  return summary && summary->is_retryable;
}

/// Finds the request that a record belongs to, even if its line has moved.
class RequestMatcher {
 public:
  explicit RequestMatcher(std::span<const RequestKey> requests) : requests_(requests) {}

  std::optional<size_t> find_request(const RecordId& id, const std::vector<bool>& is_done) {
    const auto member =
        id.identity.empty() ? &RequestKey::legacy_line_hash : &RequestKey::line_hash;
    if (id.request < requests_.size() && requests_[id.request].*member == id.line_hash &&
        !is_done[id.request]) {
      return id.request;
    }
    build_index();
    const auto has_line_hash = [&](auto entry) {
      return entry != requests_by_line_hash_.end() && entry->first == id.line_hash;
    };
    auto entry = requests_by_line_hash_.lower_bound(id.line_hash);
    if (!has_line_hash(entry)) return std::nullopt;
    // Identical lines share a legacy hash, and each of their records takes one of them.
    while (is_done[entry->second] && has_line_hash(std::next(entry))) {
      entry = requests_by_line_hash_.erase(entry);
    }
    return entry->second;
  }

  bool has_custom_id(std::string_view custom_id) {
    build_index();
    return custom_id_hashes_.contains(hash_bytes(custom_id));
  }

 private:
  /// An input that was only appended to never needs the index.
  void build_index() {
    if (!custom_id_hashes_.empty()) return;
    for (size_t index = 0; index < requests_.size(); ++index) {
      requests_by_line_hash_.emplace(requests_[index].line_hash, index);
      requests_by_line_hash_.emplace(requests_[index].legacy_line_hash, index);
      custom_id_hashes_.insert(requests_[index].custom_id_hash);
    }
  }

  std::span<const RequestKey> requests_;
  std::multimap<uint64_t, size_t> requests_by_line_hash_;
  std::unordered_set<uint64_t> custom_id_hashes_;
};

/// What the records with one format of id have in common with the input.
struct InputOverlap {
  size_t matched_count = 0;
  uint64_t edited_line_number = 0;  ///< Of a successful record whose request was edited, or 0.
};

}  // namespace

ResultFile::OutputFile::OutputFile(int descriptor, fs::path path)
    : descriptor_(descriptor), path_(std::move(path)) {
  check_result(descriptor >= 0);
}

ResultFile::OutputFile::~OutputFile() { ::close(descriptor_); }

void ResultFile::OutputFile::lock() const {
  const bool locked = ::flock(descriptor_, LOCK_EX | LOCK_NB) == 0;
  if (!locked && errno == EWOULDBLOCK) fail("another batch is writing to {}", path_.string());
  check_result(locked);
}

void ResultFile::OutputFile::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    check_result(count >= 0);
    bytes.remove_prefix(count);
  }
}

void ResultFile::OutputFile::truncate(uint64_t size) const {
  check_result(::ftruncate(descriptor_, static_cast<off_t>(size)) == 0);
}

void ResultFile::OutputFile::sync() const { check_result(::fsync(descriptor_) == 0); }

void ResultFile::OutputFile::check_result(bool succeeded) const {
  if (succeeded) return;
  const std::string cause = std::generic_category().message(errno);
  fail("cannot write to {}: {}", path_.string(), cause);
}

ResultFile::ResultFile(fs::path path, std::span<const RequestKey> requests, const ModelFlags& flags)
    : path_(std::move(path)),
      requests_(requests),
      flags_(flags),
      done_(requests.size()),
      file_(::open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666), path_) {
  if (!fs::is_regular_file(path_)) fail("{} is not a regular file", path_.string());
  file_.lock();
  resume();
}

const RunIdentity& ResultFile::get_identity() {
  if (!identity_) identity_.emplace(flags_);
  return *identity_;
}

void ResultFile::resume() {
  const auto reject = [&](uint64_t line_number, std::string_view reason) {
    fail("{} was left as it is: its line {} {}", path_.string(), line_number, reason);
  };
  constexpr std::string_view kUnrelated = "is not a result of this input and model";

  const File file(path_);
  LineReader reader(path_, kMaxHeadBytes);
  RequestMatcher matcher(requests_);
  InputOverlap overlap, legacy_overlap;
  std::vector<ByteRange> superseded;
  while (const auto line = reader.next()) {
    if (!reader.is_appendable()) reject(line->number, "is not UTF-8 with an LF line ending");
    const std::optional<RecordId> id = parse_record_id(line->text);
    if (!id && !line->ended && is_incomplete_id(line->text)) break;
    if (!id) reject(line->number, kUnrelated);

    const bool is_legacy = id->identity.empty();
    InputOverlap& format_overlap = is_legacy ? legacy_overlap : overlap;
    const std::optional<size_t> request = matcher.find_request(*id, done_);
    const auto mismatch = is_legacy ? std::nullopt : get_identity().find_mismatch(id->identity);
    const ByteRange range{line->offset, line->ended ? reader.ended_bytes() : file.size()};
    if (request && !mismatch) {
      if (!line->ended) break;
      ++format_overlap.matched_count;
      // A legacy record is final, as it was for the release that wrote it.
      if (!is_legacy && is_retryable(file, range.begin, range.end)) {
        superseded.push_back(range);
      } else {
        mark_done(*request);
      }
      continue;
    }

    // An error record is superseded by any change, a successful one only by an edit of its line.
    const auto summary = summarize_record(file.read_text(range.begin, range.end - range.begin));
    if (!summary && !line->ended) break;
    if (!summary) reject(line->number, kUnrelated);
    if (!summary->is_error) {
      if (mismatch) {
        reject(line->number,
               fmt::format("has a result of another model or other flags: {}. Restore that, or "
                           "use another output file",
                           *mismatch));
      }
      if (!matcher.has_custom_id(summary->custom_id)) {
        reject(line->number, fmt::format("has the result of custom_id {:?}, which is not in the "
                                         "input. Delete that record, or use another output file",
                                         summary->custom_id));
      }
      format_overlap.edited_line_number = line->number;
    }
    superseded.push_back(range);
  }
  // Unrelated inputs often share custom ids, so an edit is assumed only if some line is unchanged.
  for (const InputOverlap& format_overlap : {overlap, legacy_overlap}) {
    if (format_overlap.edited_line_number != 0 && format_overlap.matched_count == 0) {
      reject(format_overlap.edited_line_number,
             fmt::format("{}. Delete that record, or use another output file", kUnrelated));
    }
  }

  if (superseded.empty()) {
    file_.truncate(reader.ended_bytes());
  } else {
    move_superseded(superseded, reader.ended_bytes());
  }
  if (legacy_overlap.matched_count > 0) {
    print_diagnostic(fmt::format(
        "{} records of {} do not store their weights and flags, so only MODEL was checked",
        legacy_overlap.matched_count, path_.string()));
  }
}

void ResultFile::move_superseded(std::span<const ByteRange> records, uint64_t retained_end) {
  // The records are durable in the archive before the output is replaced, so a crash loses none.
  const File source(path_);
  const auto copy_range = [&](ByteRange range, const OutputFile& destination) {
    constexpr uint64_t kChunkBytes = 1 << 20;
    for (uint64_t offset = range.begin; offset < range.end; offset += kChunkBytes) {
      destination.write(source.read_text(offset, std::min(kChunkBytes, range.end - offset)));
    }
  };
  const fs::perms permissions = fs::status(path_).permissions();
  const fs::path target = fs::canonical(path_);
  const std::string archive_path = target.string() + ".superseded";
  const OutputFile archive(::open(archive_path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC,
                                  static_cast<mode_t>(permissions)),
                           archive_path);
  // The last line of the archive may lack its LF, and must not be joined with the next record.
  if (const File earlier(archive_path);
      earlier.size() > 0 && earlier.read_text(earlier.size() - 1, 1) != "\n") {
    archive.write("\n");
  }
  for (const ByteRange& record : records) copy_range(record, archive);
  archive.sync();
  const fs::path directory = target.parent_path();
  OutputFile(::open(directory.c_str(), O_RDONLY | O_CLOEXEC), directory).sync();

  std::string temporary_path = target.string() + ".XXXXXX";
  replacement_.emplace(::mkostemp(temporary_path.data(), O_CLOEXEC), path_);
  try {
    replacement_->lock();
    uint64_t offset = 0;
    for (const ByteRange& record : records) {
      copy_range({offset, record.begin}, *replacement_);
      offset = record.end;
    }
    copy_range({offset, retained_end}, *replacement_);
    replacement_->sync();
    fs::permissions(temporary_path, permissions);
    fs::rename(temporary_path, target);
  } catch (const std::exception&) {
    ::unlink(temporary_path.c_str());
    throw;
  }
  print_diagnostic(fmt::format("Moved {} superseded record{} to {}", records.size(),
                               records.size() == 1 ? "" : "s", archive_path));
}

void ResultFile::mark_done(size_t request) {
  if (!done_[request]) ++done_count_;
  done_[request] = true;
}

void ResultFile::add(size_t request, std::string_view members) {
  get_current_file().write(fmt::format("{}{}_{:016x}_{}\",{}}}\n", kRecordPrefix, request + 1,
                                       requests_[request].line_hash, get_identity().serialize(),
                                       members));
  mark_done(request);
}

}  // namespace treadle
