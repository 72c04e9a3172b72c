#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

namespace treadle {

/// How much of a checkpoint to download. Each scope includes those before it.
enum class FetchScope {
  config,   ///< The config and tokenizer files. Of a GGUF file, the header.
  headers,  ///< The weight files as sparse files with only a header. Offline, only if cached.
  weights,
};

struct HubOptions {
  /// A branch, a tag or a commit hash.
  std::string revision = "main";
  FetchScope scope = FetchScope::weights;
  /// Runs only when weights have to be downloaded, just before that, with the path that
  /// `FetchScope::headers` would give and the size of all shards. Throw to reject the checkpoint.
  std::function<void(const std::filesystem::path& path, uint64_t weight_bytes)> before_weights;
};

/// A checkpoint's folder, or a GGUF file. What exists is returned as it is. A hub name such as
/// "openai/gpt-oss-20b" is looked up in the Hugging Face cache, with no network if it is complete
/// there, and otherwise downloaded into it, with progress on stderr. After a folder or a hub name,
/// ":Q4_K_M" chooses among its GGUF files.
std::filesystem::path resolve_model(const std::string& name, const HubOptions& options = {});

}  // namespace treadle
