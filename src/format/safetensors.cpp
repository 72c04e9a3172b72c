#include "format/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "format/file_data.h"
#include "format/json_object.h"

namespace treadle {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr JsonObject::Range<int64_t> kSizes{0, int64_t{1} << 50};

/// A tensor as a header describes it.
struct Entry {
  std::shared_ptr<const WeightFile> file;
  std::string dtype;
  std::vector<int64_t> shape;
  size_t begin = 0;  ///< In the file.
  size_t end = 0;
};

using Entries = std::map<std::string, Entry>;

/// A file is the length of its header in 8 bytes, a JSON header, and the tensors' bytes.
std::string read_header(const File& file) {
  const std::string name = file.path().string();
  refuse_lfs_pointer(file.read_text(0, std::min<size_t>(file.size(), 64)), name);
  uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kMaxHeaderBytes) {
    fail("{} is not a safetensors file: expected a header of at most {} bytes, found {}", name,
         kMaxHeaderBytes, length);
  }
  if (sizeof length + length > file.size()) {
    fail("{} is truncated: its header ends at byte {}, and the file at {}", name,
         sizeof length + length, file.size());
  }
  return file.read_text(sizeof length, length);
}

Entries read_entries(const fs::path& path) {
  const auto file = std::make_shared<const WeightFile>(path);
  const std::string text = read_header(*file);
  const JsonObject header = JsonObject::parse(text, path.string());
  const size_t data_start = sizeof(uint64_t) + text.size();

  Entries entries;
  for (const std::string& name : header.keys()) {
    if (name == "__metadata__") continue;
    const JsonObject fields = header.object(name);
    const std::vector<int64_t> offsets = fields.integers("data_offsets", kSizes);
    if (offsets.size() != 2 || offsets[0] > offsets[1]) {
      fields.refuse("data_offsets", "a start and an end");
    }
    Entry entry{file, fields.text("dtype"), fields.integers("shape", kSizes),
                data_start + offsets[0], data_start + offsets[1]};
    if (entry.end > file->size()) {
      fail("{} is truncated: tensor {:?} ends at byte {}, and the file at {}", path.string(), name,
           entry.end, file->size());
    }
    entries.emplace(name, std::move(entry));
  }
  return entries;
}

std::set<std::string> read_shard_names(const fs::path& index) {
  const JsonObject weight_map = JsonObject::read(index).object("weight_map");
  std::set<std::string> names;
  for (const std::string& tensor : weight_map.keys()) names.insert(weight_map.text(tensor));
  return names;
}

bool is_sharded(const fs::path& directory, const FilePredicate& file_exists) {
  if (!fs::exists(directory / kShardIndexFile)) return false;
  if (!file_exists(kUnshardedWeightsFile)) return true;
  try {
    const std::set<std::string> shards = read_shard_names(directory / kShardIndexFile);
    return shards.size() > 1 && shards.contains(kUnshardedWeightsFile) &&
           std::ranges::all_of(shards, file_exists);
  } catch (const Error&) {
    return false;  // A stale index need not be valid.
  }
}

FilePredicate make_exists_predicate(const fs::path& directory) {
  return [directory](const std::string& name) { return fs::exists(directory / name); };
}

/// Only the index says where a tensor lives: other copies of it, and other files, are ignored.
Entries read_sharded_entries(const fs::path& index) {
  const JsonObject places = JsonObject::read(index).object("weight_map");
  std::map<std::string, Entries> shards;
  Entries entries;
  for (const std::string& name : places.keys()) {
    const std::string shard = places.text(name);
    if (fs::path(shard).has_parent_path()) places.refuse(name, "a file beside the index");
    const fs::path path = index.parent_path() / shard;
    if (!shards.contains(shard)) shards[shard] = read_entries(path);
    if (!entries.insert(shards[shard].extract(name)).inserted) {
      fail("{} lacks tensor {:?}, which the index places there", path.string(), name);
    }
  }
  return entries;
}

DType dtype_of(const Entry& entry, const TensorRequest& request) {
  using enum TensorRequest::Content;
  const TensorRequest::Content content = request.content;
  if (content == floats && entry.dtype == "BF16") return DType::bf16;
  if (content == floats && entry.dtype == "F16") return DType::f16;
  if (content == floats && entry.dtype == "F32") return DType::f32;
  const std::string_view wanted = content == floats  ? "BF16, F16 or F32"
                                  : content == fp8   ? "F8_E4M3"
                                  : content == int8  ? "I8"
                                  : content == int32 ? "I32"
                                                     : "U8";
  if (content != floats && entry.dtype == wanted) return DType::u8;
  fail("{}: tensor {}: expected {}, found {:?}", entry.file->path().string(), request.name, wanted,
       entry.dtype);
}

class Safetensors : public TensorSource {
 public:
  Safetensors(const fs::path& origin, Entries entries)
      : origin_(origin.string()),
        entries_(std::move(entries)),
        has_data_(!fs::exists(origin.parent_path() / kHeadersOnlyMarkerFile)) {}

  bool stores(const std::string& name) const override { return entries_.contains(name); }

  TensorHeader describe(const std::string& name) const override {
    return {find(name).dtype, find(name).shape};
  }

  Tensor get(const TensorRequest& request) const override {
    const Entry& entry = find(request.name);
    const std::string file = entry.file->path().string();
    // Packed words are mostly stored transposed, and so are read a few at a time.
    const bool words = request.content == TensorRequest::Content::int32;
    Tensor tensor{
        request.name, dtype_of(entry, request), entry.shape,
        words ? mapped_data(entry.file, entry.begin) : file_data(entry.file, entry.begin)};
    if (tensor.shape != request.shape) {
      fail("{}: tensor {}: expected shape {} from the config, found {}", file, tensor.name,
           request.shape, tensor.shape);
    }
    if (words) tensor.shape.push_back(4);
    if (tensor.byte_count() != entry.end - entry.begin) {
      fail("{}: tensor {}: expected {} bytes, found {}", file, tensor.name, tensor.byte_count(),
           entry.end - entry.begin);
    }
    used_names_.insert(request.name);
    return tensor;
  }

  std::vector<Tensor> list_unused_tensors() const override {
    std::vector<Tensor> tensors;
    for (const auto& [name, entry] : entries_) {
      if (used_names_.contains(name)) continue;
      const auto byte_count = static_cast<int64_t>(entry.end - entry.begin);
      tensors.push_back({name, DType::u8, {byte_count}, file_data(entry.file, entry.begin)});
    }
    return tensors;
  }

  bool has_data() const override { return has_data_; }

 private:
  const Entry& find(const std::string& name) const {
    if (!stores(name)) fail("{} lacks tensor {}", origin_, name);
    return entries_.at(name);
  }

  std::string origin_;
  Entries entries_;
  bool has_data_;
  mutable std::set<std::string> used_names_;
};

}  // namespace

std::vector<std::string> list_weight_files(const fs::path& directory,
                                           const FilePredicate& file_exists) {
  if (!is_sharded(directory, file_exists)) return {kUnshardedWeightsFile};
  const std::set<std::string> shards = read_shard_names(directory / kShardIndexFile);
  return {shards.begin(), shards.end()};
}

bool has_weights(const fs::path& directory) {
  const FilePredicate file_exists = make_exists_predicate(directory);
  return std::ranges::all_of(list_weight_files(directory, file_exists), file_exists);
}

size_t get_safetensors_data_offset(std::string_view prefix) {
  uint64_t header_bytes = 0;
  if (prefix.size() < sizeof header_bytes) return 0;
  std::memcpy(&header_bytes, prefix.data(), sizeof header_bytes);
  return header_bytes > kMaxHeaderBytes ? 0 : sizeof header_bytes + header_bytes;
}

std::unique_ptr<TensorSource> open_safetensors(const fs::path& directory) {
  if (is_sharded(directory, make_exists_predicate(directory))) {
    const fs::path index = directory / kShardIndexFile;
    return std::make_unique<Safetensors>(index, read_sharded_entries(index));
  }
  const fs::path file = directory / kUnshardedWeightsFile;
  if (!fs::exists(file)) {
    fail("{} has no weights: expected {} or {}", directory.string(), kUnshardedWeightsFile,
         kShardIndexFile);
  }
  return std::make_unique<Safetensors>(file, read_entries(file));
}

std::vector<Tensor> list_raw_tensors(const fs::path& directory) {
  return open_safetensors(directory)->list_unused_tensors();
}

}  // namespace treadle
