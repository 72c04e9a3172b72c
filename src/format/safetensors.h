#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "format/tensor_source.h"

namespace treadle {

inline constexpr const char* kUnshardedWeightsFile = "model.safetensors";
inline constexpr const char* kShardIndexFile = "model.safetensors.index.json";
/// Marks a directory whose safetensors files are sparse: a header, then a hole for the data.
inline constexpr const char* kHeadersOnlyMarkerFile = ".headers-only";

using FilePredicate = std::function<bool(const std::string& name)>;

/// The names of a checkpoint's weight files. As in transformers, model.safetensors takes precedence
/// over the index in `directory`, unless that lists it as one of several existing shards.
std::vector<std::string> list_weight_files(const std::filesystem::path& directory,
                                           const FilePredicate& file_exists);

/// Whether every weight file of the checkpoint is in `directory`.
bool has_weights(const std::filesystem::path& directory);

/// The offset of the tensor data in a file that begins with `prefix`, or 0 if that is invalid.
size_t get_safetensors_data_offset(std::string_view prefix);

/// Reads and validates the headers of the checkpoint's weight files.
std::unique_ptr<TensorSource> open_safetensors(const std::filesystem::path& directory);

/// Every tensor of that checkpoint as a one-dimensional array of its stored bytes, sorted by name.
std::vector<Tensor> list_raw_tensors(const std::filesystem::path& directory);

}  // namespace treadle
