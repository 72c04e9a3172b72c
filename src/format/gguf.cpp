#include "format/gguf.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/integers.h"

namespace treadle {
namespace {

constexpr size_t kMaxHeaderBytes = size_t{64} << 20;
constexpr uint64_t kMaxFields = 4096;
constexpr uint64_t kMaxTensors = 1 << 16;
constexpr uint64_t kMaxListItems = 1 << 21;
constexpr uint64_t kShortList = 1024;
constexpr unsigned kMaxParts = 512;

constexpr uint32_t kFlag = 7, kString = 8, kList = 9;  // Types of metadata.

constexpr std::array<std::string_view, 44> kTypeNames{
    "F32",     "F16",   "Q4_0",   "Q4_1",  "",      "",       "Q5_0", "Q5_1",    "Q8_0",
    "Q8_1",    "Q2_K",  "Q3_K",   "Q4_K",  "Q5_K",  "Q6_K",   "Q8_K", "IQ2_XXS", "IQ2_XS",
    "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8",   "I16",     "I32",
    "I64",     "F64",   "IQ1_M",  "BF16",  "",      "",       "",     "TQ1_0",   "TQ2_0",
    "",        "",      "",       "MXFP4", "NVFP4", "Q1_0",   "Q2_0", "F8_E4M3"};

/// Reads a header's little-endian fields in order, and never past its end.
class Cursor {
 public:
  Cursor(const WeightFile& file, size_t position) : file_(file), position_(position) {}

  size_t position() const { return position_; }

  template <class... Arguments>
  [[noreturn]] void refuse(fmt::format_string<Arguments...> text, Arguments&&... arguments) const {
    fail("{}: {}", file_.path().string(), fmt::format(text, std::forward<Arguments>(arguments)...));
  }

  std::string_view take(uint64_t bytes) {
    if (bytes > file_.size() - position_) {
      fail("{} is truncated: its header goes on past byte {}", file_.path().string(), file_.size());
    }
    if (bytes > kMaxHeaderBytes - position_) {
      refuse("expected a header of at most {} bytes", kMaxHeaderBytes);
    }
    position_ += bytes;
    return {reinterpret_cast<const char*>(file_.mapping()) + position_ - bytes, bytes};
  }

  template <class T>
  T read() {
    std::array<char, sizeof(T)> bytes{};
    take(bytes.size()).copy(bytes.data(), bytes.size());
    return std::bit_cast<T>(bytes);
  }

  template <class T = uint64_t>
  T count(uint64_t most, std::string_view what) {
    const T count = read<T>();
    if (count > most) refuse("expected at most {} {}, found {}", most, what, count);
    return count;
  }

  std::string_view string() { return take(read<uint64_t>()); }
  std::string name() { return std::string(take(count(256, "bytes in a name"))); }

  double number(uint32_t type) {
    switch (type) {
      case 0:
      case kFlag:
        return read<uint8_t>();
      case 1:
        return read<int8_t>();
      case 2:
        return read<uint16_t>();
      case 3:
        return read<int16_t>();
      case 4:
        return read<uint32_t>();
      case 5:
        return read<int32_t>();
      case 6:
        return read<float>();
      case 10:
        return static_cast<double>(read<uint64_t>());
      case 11:
        return static_cast<double>(read<int64_t>());
      case 12:
        return read<double>();
      default:
        refuse("expected a number at byte {}, found a value of type {}", position_, type);
    }
  }

  /// The type of a list's items, and how many there are.
  std::pair<uint32_t, uint64_t> list() {
    const auto type = read<uint32_t>();
    return {type, count(kMaxListItems, "items in a list")};
  }

 private:
  const WeightFile& file_;
  size_t position_;
};

/// Null for a list that is only passed over.
nlohmann::json read_value(Cursor& cursor, uint32_t type) {
  if (type == kString) return cursor.string();
  if (type == kFlag) return cursor.number(type) != 0;
  if (type != kList) return cursor.number(type);
  const auto [item_type, count] = cursor.list();
  nlohmann::json items;
  for (uint64_t i = 0; i < count; ++i) {
    if (item_type == kString) {
      cursor.string();
    } else if (const double number = cursor.number(item_type); count <= kShortList) {
      items.push_back(number);
    }
  }
  return items;
}

void check_start(const WeightFile& file, Cursor& cursor) {
  const std::string start = file.read_text(0, std::min<size_t>(file.size(), 64));
  refuse_lfs_pointer(start, file.path().string());
  if (!start.starts_with("GGUF")) {
    fail("{} is not a GGUF file; for safetensors, give the folder that holds config.json",
         file.path().string());
  }
  cursor.take(4);
  if (const auto version = cursor.read<uint32_t>(); version != 2 && version != 3) {
    cursor.refuse("expected version 2 or 3 of GGUF, little-endian, found {}", version);
  }
}

/// A tensor, and its place after the header.
struct Entry {
  GgufTensor tensor;
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

Entry read_entry(Cursor& cursor) {
  constexpr uint64_t kMaxElements = uint64_t{1} << 40;
  GgufTensor tensor{cursor.name()};
  uint64_t elements = 1;
  for (auto left = cursor.count<uint32_t>(4, "dimensions"); left > 0; --left) {
    const auto size = cursor.read<uint64_t>();
    if (size == 0 || size > std::min<uint64_t>(kMaxElements / elements, 1 << 30)) {
      cursor.refuse("tensor {:?} has a dimension of {}", tensor.name, size);
    }
    elements *= size;
    tensor.shape.insert(tensor.shape.begin(), static_cast<int64_t>(size));
  }
  // Writers differ in how many outer dimensions of 1 they store: llama.cpp pads the rank to 4.
  tensor.shape.erase(tensor.shape.begin(),
                     std::ranges::find_if(tensor.shape, [](int64_t size) { return size != 1; }));
  if (tensor.shape.empty()) tensor.shape = {1};
  const auto type = cursor.read<uint32_t>();
  tensor.type = GgufType{type};
  const GgufBlock block = block_of(tensor.type);
  if (block.bytes == 0) {
    const bool named = type < kTypeNames.size() && !kTypeNames[type].empty();
    cursor.refuse(
        "tensor {:?}: expected F32, F16, BF16, Q8_0, Q6_K, Q5_K, Q5_1, Q5_0, Q4_K, Q4_1, Q4_0 or "
        "MXFP4, found {}",
        tensor.name, named ? std::string(kTypeNames[type]) : fmt::format("type {}", type));
  }
  if (tensor.shape.back() % block.weights != 0) {
    cursor.refuse("tensor {:?}: rows of {} need a multiple of {} weights, found {}", tensor.name,
                  kTypeNames[type], block.weights, tensor.shape.back());
  }
  return {std::move(tensor), cursor.count(uint64_t{1} << 50, "bytes before a tensor"),
          elements / block.weights * block.bytes};
}

}  // namespace

GgufBlock block_of(GgufType type) {
  using enum GgufType;
  static const std::map<GgufType, GgufBlock> blocks{
      {f32, {1, 4}},     {f16, {1, 2}},      {bf16, {1, 2}},     {q4_0, {32, 18}},
      {q4_1, {32, 20}},  {q5_0, {32, 22}},   {q5_1, {32, 24}},   {q8_0, {32, 34}},
      {mxfp4, {32, 17}}, {q4_k, {256, 144}}, {q5_k, {256, 176}}, {q6_k, {256, 210}}};
  return blocks.contains(type) ? blocks.at(type) : GgufBlock{};
}

Gguf::Gguf(const std::filesystem::path& path) {
  const std::vector<std::string> parts = gguf_parts(path.string());
  const auto count = static_cast<int>(parts.size());
  file_ = std::make_shared<WeightFile>(parts[0]);
  metadata_ = read_part(file_);
  if (const int stated = metadata_->integer("split.count", {0, 1 << 16}, 1);
      std::max(stated, 1) != count) {
    fail("{} is one of {} parts, whose names must end like -00001-of-{:05}.gguf", name(), stated,
         stated);
  }
  for (int part = 1; part < count; ++part) {
    read_part(std::make_shared<WeightFile>(parts[part])).integer("split.no", {part, part});
  }
}

JsonObject Gguf::read_part(const std::shared_ptr<const WeightFile>& file) {
  Cursor cursor(*file, 0);
  check_start(*file, cursor);
  const uint64_t tensor_count = cursor.count(kMaxTensors - tensors_.size(), "tensors");
  nlohmann::json fields = nlohmann::json::object();
  for (uint64_t left = cursor.count(kMaxFields, "fields"); left > 0; --left) {
    const std::string key = cursor.name();
    if (fields.contains(key)) cursor.refuse("the field {:?} appears twice", key);
    const auto type = cursor.read<uint32_t>();
    if (type == kList && file == file_) lists_[key] = cursor.position();
    fields[key] = read_value(cursor, type);
  }
  JsonObject metadata = JsonObject::parse(
      fields.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace), file->path().string());

  std::vector<Entry> entries;
  while (entries.size() < tensor_count) entries.push_back(read_entry(cursor));
  const size_t start =
      round_up(cursor.position(), metadata.integer("general.alignment", {1, 1 << 24}, 32));
  // Tensors that shared their bytes could make a small file ask for any amount of memory.
  std::ranges::sort(entries, {}, &Entry::offset);
  uint64_t end = 0;
  for (auto& [tensor, offset, bytes] : entries) {
    if (offset < end) cursor.refuse("tensor {:?} overlaps another", tensor.name);
    end = offset + bytes;
    if (start + end > file->size()) {
      fail("{} is truncated: tensor {:?} ends at byte {}, and the file at {}",
           file->path().string(), tensor.name, start + end, file->size());
    }
    tensor.data = file_data(file, start + offset);
    if (!tensors_.emplace(tensor.name, tensor).second) {
      cursor.refuse("tensor {:?} appears twice", tensor.name);
    }
  }
  return metadata;
}

std::vector<std::string_view> Gguf::strings(const std::string& key) const {
  if (!lists_.contains(key)) return {};
  Cursor cursor(*file_, lists_.at(key));
  const auto [type, count] = cursor.list();
  if (type != kString) cursor.refuse("{}: expected a list of strings", key);
  std::vector<std::string_view> strings(count);
  for (std::string_view& string : strings) string = cursor.string();
  return strings;
}

std::vector<double> Gguf::numbers(const std::string& key) const {
  if (!lists_.contains(key)) return {};
  Cursor cursor(*file_, lists_.at(key));
  const auto [type, count] = cursor.list();
  std::vector<double> numbers(count);
  for (double& number : numbers) number = cursor.number(type);
  return numbers;
}

std::vector<std::string> gguf_parts(const std::string& name) {
  const auto ending = [](unsigned part, unsigned count) {
    return fmt::format("-{:05}-of-{:05}.gguf", part, count);
  };
  const size_t length = ending(1, 1).size();
  if (name.size() < length) return {name};
  const std::string stem = name.substr(0, name.size() - length);
  const auto number_at = [&](size_t place) {
    unsigned number = 0;
    std::from_chars(&name[stem.size() + place], &name[stem.size() + place + 5], number);
    return number;
  };
  const unsigned count = number_at(10);
  if (count == 0 || name != stem + ending(number_at(1), count)) return {name};
  if (count > kMaxParts) fail("{}: expected at most {} parts", name, kMaxParts);
  std::vector<std::string> parts;
  for (unsigned part = 1; part <= count; ++part) parts.push_back(stem + ending(part, count));
  return parts;
}

}  // namespace treadle
