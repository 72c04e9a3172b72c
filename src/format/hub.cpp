#include "format/hub.h"

#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "format/gguf.h"
#include "format/hub/download.h"
#include "format/hub/gguf_choice.h"
#include "format/hub/progress.h"
#include "format/hub/settings.h"
#include "format/safetensors.h"
#include "format/sidecar_files.h"

namespace treadle {
namespace {

namespace fs = std::filesystem;
using hub::is_hub_path;
using FileNames = std::vector<std::string>;

constexpr const char* kConfig = "config.json";
constexpr const char* kTokenizer = "tokenizer.json";

/// Every file that a load reads if it exists, other than the weights and their index.
FileNames list_config_files() {
  return {kConfig,
          "generation_config.json",
          "tokenizer_config.json",
          "special_tokens_map.json",
          "chat_template.jinja",
          "chat_template.json",
          "additional_chat_templates/tool_use.jinja",
          kTokenizer,
          kAdapterConfigFile,
          kModelOptConfigFile};
}

/// The files that a cached snapshot lacks.
struct MissingFiles {
  FileNames required;  ///< The load needs them, or the commit is known to have them.
  FileNames unknown;   ///< The cache does not record whether the commit has them.
  bool lacks_weights = false;
};

MissingFiles find_missing_files(const hub::ModelCache& cache, const std::string& commit,
                                FetchScope scope) {
  const fs::path snapshot = cache.snapshot(commit);
  const std::optional<FileNames> listing = cache.read_listing(commit);
  const auto is_cached = [&](const std::string& name) { return fs::exists(snapshot / name); };
  const auto exists_in_commit = [&](const std::string& name) {
    return is_cached(name) || (listing && std::ranges::contains(*listing, name));
  };
  MissingFiles missing;
  for (const std::string& name : list_config_files()) {
    if (is_cached(name)) continue;
    if (exists_in_commit(name) || name == kConfig ||
        (name == kTokenizer && scope == FetchScope::weights)) {
      missing.required.push_back(name);
    } else if (!listing && !cache.is_absence_confirmed(commit, name)) {
      missing.unknown.push_back(name);
    }
  }
  if (scope == FetchScope::config) return missing;
  const FileNames weight_files = list_weight_files(snapshot, exists_in_commit);
  const auto uncached = std::ranges::find_if_not(weight_files, is_cached);
  missing.lacks_weights = uncached != weight_files.end();
  if (missing.lacks_weights && scope == FetchScope::weights) missing.required.push_back(*uncached);
  return missing;
}

/// Downloads the weight files in `names`. `fetch_headers` gives the path for `before_weights`.
void fetch_weights(hub::Download& download, const std::string& model, const FileNames& names,
                   const HubOptions& options, const std::function<fs::path()>& fetch_headers) {
  const hub::ModelCache cache(model);
  const std::vector<hub::FileInfo> files = download.describe_files(names);
  uint64_t weight_bytes = 0;
  uint64_t missing_bytes = 0;
  for (const hub::FileInfo& file : files) {
    weight_bytes += file.size;
    if (!fs::exists(cache.snapshot(file.commit) / file.name))
      missing_bytes += cache.missing_bytes(file);
  }
  if (missing_bytes > 0) {
    if (options.before_weights) options.before_weights(fetch_headers(), weight_bytes);
    spdlog::info("Downloading {} of {} into {}", hub::size_text(missing_bytes), model,
                 hub::cache_root().string());
  }
  download.fetch_files(files);
}

/// Downloads what the cache lacks of a safetensors checkpoint, within `options.scope`.
fs::path fetch_checkpoint(const std::string& model, const std::string& commit,
                          const HubOptions& options) {
  const hub::ModelCache cache(model);
  fs::path snapshot = cache.snapshot(commit);
  hub::Download download(model, commit);
  FileNames config_files = list_config_files();
  download.fetch_optional_files(config_files);
  cache.save_commit(options.revision, commit);
  if (options.scope == FetchScope::config) return snapshot;

  if (!fs::exists(snapshot / kTokenizer)) fail("the model has no {}", kTokenizer);
  if (!find_missing_files(cache, commit, options.scope).lacks_weights) return snapshot;
  download.fetch_optional_files({kShardIndexFile});
  config_files.emplace_back(kShardIndexFile);
  const FileNames names = list_weight_files(snapshot, [&](const std::string& name) {
    return is_hub_path(name) && download.has_file(name);
  });
  for (const std::string& name : names) {
    if (!is_hub_path(name) || name.contains('/')) {
      fail("{}: expected the name of a file beside the index, found {:.80?}", kShardIndexFile,
           name);
    }
  }
  const auto fetch_headers = [&] {
    download.fetch_headers(names);
    return cache.link_header_checkpoint(commit, config_files);
  };
  if (options.scope == FetchScope::headers) return fetch_headers();
  fetch_weights(download, model, names, options, fetch_headers);
  return snapshot;
}

/// The commit that `revision` names on the hub. Throws unless it has a config.json.
std::string fetch_commit(const std::string& model, const std::string& revision) {
  hub::RemoteModel remote(model);
  if (const auto config = remote.describe(revision, kConfig)) return config->commit;
  if (remote.describe(revision, kAdapterConfigFile)) {
    fail("it has an {} and no {}: PEFT adapters are not supported", kAdapterConfigFile, kConfig);
  }
  fail("there is no such folder, and the hub has no {} for this name at {:?} (HTTP 404)", kConfig,
       revision);
}

fs::path resolve_offline(const std::string& model, const HubOptions& options) {
  const hub::ModelCache cache(model);
  const auto commit = cache.find_commit(options.revision);
  const MissingFiles missing = commit ? find_missing_files(cache, *commit, options.scope)
                                      : MissingFiles{.required = {kConfig}};
  if (!commit || !missing.required.empty()) {
    fail("HF_HUB_OFFLINE is set, and there is no such folder, nor its {} in {}",
         fmt::join(missing.required, ", "), hub::cache_root().string());
  }
  if (!missing.unknown.empty()) {
    spdlog::warn("HF_HUB_OFFLINE is set, so {} is assumed to have no {}", model,
                 fmt::join(missing.unknown, ", "));
  }
  const fs::path marker = cache.header(*commit, kHeadersOnlyMarkerFile);
  return missing.lacks_weights && fs::exists(marker) ? marker.parent_path()
                                                     : cache.snapshot(*commit);
}

fs::path resolve_on_hub(const std::string& model, const HubOptions& options) {
  if (hub::is_offline()) return resolve_offline(model, options);
  const hub::ModelCache cache(model);
  const auto commit = cache.find_commit(options.revision);
  // A model whose weights are cached stays at its cached commit.
  if (commit && fs::exists(cache.snapshot(*commit) / kConfig)) {
    const MissingFiles missing = find_missing_files(cache, *commit, options.scope);
    if (!missing.lacks_weights) {
      if (missing.required.empty() && missing.unknown.empty()) return cache.snapshot(*commit);
      try {
        return fetch_checkpoint(model, *commit, options);
      } catch (const Error& error) {
        if (!missing.required.empty()) throw;
        fail(
            "cannot check whether the model has {}, which the cache lacks: {}; set "
            "HF_HUB_OFFLINE=1 to run without them",
            fmt::join(missing.unknown, ", "), error.what());
      }
    }
  }
  return fetch_checkpoint(model, fetch_commit(model, options.revision), options);
}

std::optional<fs::path> find_cached_gguf(const hub::ModelCache& cache, const std::string& commit,
                                         const std::string& tag) {
  const fs::path snapshot = cache.snapshot(commit);
  const std::optional<FileNames> listing = cache.read_listing(commit);
  // Without a listing, only the first default type is certain to be the one that the hub would
  // give.
  const bool needs_first_default = tag.empty() && !listing && !hub::is_offline();
  const auto file = hub::find_gguf(listing ? *listing : hub::files_under(snapshot),
                                   needs_first_default ? hub::kDefaultGgufTags.front() : tag);
  const auto is_cached = [&](const std::string& part) { return fs::exists(snapshot / part); };
  if (!file || !std::ranges::all_of(gguf_parts(*file), is_cached)) return std::nullopt;
  return snapshot / *file;
}

fs::path resolve_gguf_on_hub(const std::string& model, const std::string& tag,
                             const HubOptions& options) {
  const hub::ModelCache cache(model);
  if (const auto commit = cache.find_commit(options.revision)) {
    if (const auto path = find_cached_gguf(cache, *commit, tag)) return *path;
  }
  if (hub::is_offline()) {
    fail("HF_HUB_OFFLINE is set, and {} has no whole GGUF file of that type",
         hub::cache_root().string());
  }
  const auto [commit, files] = hub::fetch_listing(model, options.revision);
  const FileNames parts = gguf_parts(hub::choose_gguf(files, tag));
  cache.save_commit(options.revision, commit);
  hub::Download download(model, commit);
  const auto fetch_headers = [&] {
    download.fetch_headers(parts);
    return cache.header(commit, parts.front());
  };
  if (options.scope != FetchScope::weights) return fetch_headers();
  fetch_weights(download, model, parts, options, fetch_headers);
  return cache.snapshot(commit) / parts.front();
}

}  // namespace

fs::path resolve_model(const std::string& name, const HubOptions& options) {
  try {
    if (fs::exists(name)) {
      if (fs::exists(fs::path(name) / kConfig)) return name;
      const std::vector<std::string> models = hub::models_among(hub::files_under(name));
      return models.empty() ? fs::path(name) : fs::path(name) / hub::choose_gguf(models, "");
    }
    const size_t colon = std::min(name.rfind(':'), name.size());
    const std::string model = name.substr(0, colon),
                      tag = name.substr(std::min(colon + 1, name.size()));
    if (fs::is_directory(model))
      return fs::path(model) / hub::choose_gguf(hub::files_under(model), tag);
    if (model.ends_with(".gguf")) fail("there is no such file");
    if (!is_hub_path(model) || std::ranges::count(model, '/') != 1) {
      fail("there is no such folder, and a name on the hub looks like OWNER/MODEL");
    }
    if (!is_hub_path(options.revision)) fail("{:?} is not a revision", options.revision);
    const bool gguf = model != name || model.ends_with("GGUF") || model.ends_with("gguf");
    return gguf ? resolve_gguf_on_hub(model, tag, options) : resolve_on_hub(model, options);
  } catch (const hub::TransientError& error) {
    fail<hub::TransientError>("{}: {}", name, error.what());
  } catch (const std::runtime_error& error) {
    fail("{}: {}", name, error.what());
  }
}

}  // namespace treadle
