#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "format/file_data.h"
#include "format/json_object.h"

namespace treadle {

/// The types of tensor that can be read, with the format's numbers.
enum class GgufType : uint32_t {
  f32 = 0,
  f16 = 1,
  q4_0 = 2,
  q4_1 = 3,
  q5_0 = 6,
  q5_1 = 7,
  q8_0 = 8,
  q4_k = 12,
  q5_k = 13,
  q6_k = 14,
  bf16 = 30,
  mxfp4 = 39,
};

/// A row is a whole number of blocks.
struct GgufBlock {
  int weights = 0;
  int bytes = 0;
};

GgufBlock block_of(GgufType type);

struct GgufTensor {
  std::string name;
  GgufType type{};
  /// Row-major, which is the reverse of the file's order, without leading dimensions of 1. A matrix
  /// of one row has rank 1, and a scalar has shape {1}.
  std::vector<int64_t> shape;
  std::shared_ptr<const TensorData> data;
};

/// The checked headers of a GGUF file, or of all the parts of a split one.
class Gguf {
 public:
  /// `path` may be any of the parts. A tensor of another type is refused by name.
  explicit Gguf(const std::filesystem::path& path);

  /// The first part's path, for errors.
  std::string name() const { return file_->path().string(); }
  /// Every field but long lists and lists of strings. In a list, a flag is 0 or 1.
  const JsonObject& metadata() const { return *metadata_; }
  /// Lists of any length, which are empty if absent. The strings last as long as this object.
  std::vector<std::string_view> strings(const std::string& key) const;
  std::vector<double> numbers(const std::string& key) const;

  const std::map<std::string, GgufTensor>& tensors() const { return tensors_; }

 private:
  /// Returns the part's metadata.
  JsonObject read_part(const std::shared_ptr<const WeightFile>& file);

  std::shared_ptr<const WeightFile> file_;
  std::optional<JsonObject> metadata_;
  std::map<std::string, size_t> lists_;  ///< Where each begins in `file_`.
  std::map<std::string, GgufTensor> tensors_;
};

/// The names of all parts, if this one ends like "-00002-of-00003.gguf". Otherwise itself.
std::vector<std::string> gguf_parts(const std::string& name);

}  // namespace treadle
