#include "batch_identity.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <ranges>
#include <utility>

#include "backend/devices.h"
#include "base/file.h"
#include "format/gguf.h"
#include "format/hub.h"
#include "format/safetensors.h"
#include "local/load.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace treadle {
namespace {

namespace fs = std::filesystem;

/// Weights up to this size are hashed in full.
constexpr size_t kMaxFullyHashedBytes = size_t{1} << 30;
constexpr size_t kChunkBytes = size_t{1} << 20;
/// Of larger weights, each tensor contributes one sample per interval, and at least one.
constexpr size_t kSampleIntervalBytes = size_t{32} << 20;
constexpr size_t kSampleBytes = 4096;
/// Covers the metadata of a GGUF file, including its vocabulary and chat template.
constexpr size_t kGgufHeaderBytes = size_t{32} << 20;

std::string format_hash(uint64_t hash) { return fmt::format("{:08x}", hash >> 32); }

/// The tensors as bytes, sorted by name, so the hash does not depend on sharding.
std::vector<Tensor> list_weights(const fs::path& checkpoint) {
  if (fs::is_directory(checkpoint)) return list_raw_tensors(checkpoint);
  std::vector<Tensor> tensors;
  const Gguf file(checkpoint);
  for (const auto& [name, tensor] : file.tensors()) {
    const GgufBlock block = block_of(tensor.type);
    const int64_t element_count = std::ranges::fold_left(tensor.shape, 1, std::multiplies());
    tensors.push_back(
        {name, DType::u8, {element_count / block.weights * block.bytes}, tensor.data});
  }
  return tensors;
}

std::string hash_weights(const fs::path& checkpoint) {
  const std::vector<Tensor> tensors = list_weights(checkpoint);
  size_t total_bytes = 0;
  for (const Tensor& tensor : tensors) total_bytes += tensor.byte_count();
  const bool is_sampled = total_bytes > kMaxFullyHashedBytes;
  const size_t interval_bytes = is_sampled ? kSampleIntervalBytes : kChunkBytes;

  uint64_t hash = 0;
  std::string buffer;
  for (const Tensor& tensor : tensors) {
    const size_t byte_count = tensor.byte_count();
    hash = hash_bytes(fmt::format("{} {}", tensor.name, byte_count), hash);
    for (size_t offset = 0; offset < byte_count; offset += interval_bytes) {
      const size_t length = std::min(interval_bytes, byte_count - offset);
      buffer.resize(is_sampled ? std::min(kSampleBytes, length) : length);
      // The sample is centred, since the first rows of an embedding are often untrained.
      tensor.data->read(offset + (length - buffer.size()) / 2,
                        std::as_writable_bytes(std::span(buffer)));
      hash = hash_bytes(buffer, hash);
    }
  }
  return format_hash(hash);
}

uint64_t hash_file(const fs::path& path, uint64_t seed, size_t max_bytes = SIZE_MAX) {
  const File file(path);
  const size_t byte_count = std::min(file.size(), max_bytes);
  for (size_t offset = 0; offset < byte_count; offset += kChunkBytes) {
    seed = hash_bytes(file.read_text(offset, std::min(kChunkBytes, byte_count - offset)), seed);
  }
  return seed;
}

/// Hashes those of the named files that exist. A GGUF checkpoint has none.
std::string hash_files(const fs::path& checkpoint, std::initializer_list<std::string_view> names) {
  uint64_t hash = 0;
  for (const std::string_view name : names) {
    if (fs::exists(checkpoint / name)) hash = hash_file(checkpoint / name, hash_bytes(name, hash));
  }
  return format_hash(hash);
}

std::string hash_config(const fs::path& checkpoint) {
  if (fs::is_directory(checkpoint)) {
    return hash_files(checkpoint, {"config.json", "generation_config.json"});
  }
  return format_hash(hash_file(gguf_parts(checkpoint.string()).front(), 0, kGgufHeaderBytes));
}

std::string hash_chat_template(const fs::path& checkpoint, const fs::path& override_path) {
  if (!override_path.empty()) return format_hash(hash_file(override_path, 0));
  return hash_files(checkpoint, {"chat_template.jinja", "chat_template.json",
                                 "additional_chat_templates/tool_use.jinja"});
}

std::string get_name(Quantization quantization) {
  switch (quantization) {
    case Quantization::none:
      return "none";
    case Quantization::int8:
      return "int8";
    case Quantization::int4:
      return "int4";
  }
  std::unreachable();
}

std::string get_name(KvType type) {
  switch (type) {
    case KvType::bf16:
      return "bfloat16";
    case KvType::fp8:
      return "fp8";
  }
  std::unreachable();
}

std::string get_name(Device device) {
  switch (device) {
    case Device::automatic:
      return get_name(resolve_device(device));
    case Device::cpu:
      return "cpu";
    case Device::cuda:
      return "cuda";
    case Device::mlx:
      return "mlx";
  }
  std::unreachable();
}

}  // namespace

uint64_t hash_bytes(std::string_view bytes, uint64_t seed) {
  return XXH64(bytes.data(), bytes.size(), seed);
}

RunIdentity::RunIdentity(const ModelFlags& flags) {
  const fs::path checkpoint = resolve_model(
      flags.model, {.revision = flags.revision,
                    .scope = flags.random_weights ? FetchScope::config : FetchScope::weights});
  const ExecutorOptions& executor = flags.executor;
  fields_ = {
      {"the hash of the weights", flags.random_weights ? "random" : hash_weights(checkpoint)},
      {"the hash of the model config", hash_config(checkpoint)},
      {"the hash of the tokenizer files",
       hash_files(checkpoint,
                  {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"})},
      {"the hash of the chat template", hash_chat_template(checkpoint, flags.chat_template)},
      {"--quantization", get_name(flags.quantization)},
      {"--kv-cache-dtype", get_name(executor.kv_type)},
      {"--device", get_name(flags.device)},
      {"--precise-activations", executor.precise_activations ? "on" : "off"},
      {"--max-model-len",
       executor.max_model_len > 0 ? std::to_string(executor.max_model_len) : "unset"},
  };
}

std::string RunIdentity::serialize() const {
  return fmt::to_string(fmt::join(fields_ | std::views::transform(&Field::value), "-"));
}

std::optional<std::string> RunIdentity::find_mismatch(std::string_view serialized) const {
  for (const auto& [field, part] : std::views::zip(fields_, std::views::split(serialized, '-'))) {
    if (const std::string_view value(part); value != field.value) {
      return fmt::format("{} was {} and is now {}", field.name, value, field.value);
    }
  }
  return std::nullopt;
}

}  // namespace treadle
