#include "format/hub/gguf_choice.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <tuple>

#include "base/error.h"
#include "format/gguf.h"

namespace treadle::hub {
namespace {

namespace fs = std::filesystem;

std::string lower(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return text;
}

bool is_first_gguf_part(const std::string& file) {
  return file.ends_with(".gguf") && gguf_parts(file).front() == file;
}

/// Case-sensitive, as in llama.cpp: "Qwen-MTP-Q8_0.gguf" is a model, and "mtp-Qwen.gguf" a draft.
bool is_auxiliary_gguf(const std::string& file) {
  constexpr std::array kKeywords{"dflash-", "dspark-", "eagle3-", "imatrix", "mtp-"};
  const std::string name = fs::path(file).filename();
  return lower(file).contains("mmproj") || std::ranges::any_of(kKeywords, [&](const char* keyword) {
           return name.contains(keyword);
         });
}

/// How closely a file matches a tag. A closer match compares less.
enum class TagMatch { file_name, stem_suffix, token, none };

/// `tag` is in lower case. It matches only whole tokens, so "f16" does not match "BF16".
TagMatch match_tag(const std::string& file, const std::string& tag) {
  if (!is_first_gguf_part(file)) return TagMatch::none;
  const std::string path = "/" + lower(file);
  if (path.ends_with("/" + tag)) return TagMatch::file_name;
  if (is_auxiliary_gguf(file)) return TagMatch::none;
  const std::string stem = path.substr(0, std::min(path.rfind("-00001-of-"), path.rfind('.')));
  for (const char before : {'-', '.', '_', '/'}) {
    if (stem.ends_with(before + tag)) return TagMatch::stem_suffix;
  }
  for (const char before : {'-', '.', '/'}) {
    if (path.contains(before + tag + '-') || path.contains(before + tag + '.'))
      return TagMatch::token;
  }
  return TagMatch::none;
}

/// Among equally close matches the shortest name wins: "m-Q4_K_M.gguf" over "m-UD-Q4_K_M.gguf".
std::optional<std::string> find_tagged_gguf(const std::vector<std::string>& files,
                                            const std::string& tag) {
  const auto get_rank = [lowercase_tag = lower(tag)](const std::string& file) {
    return std::tuple(match_tag(file, lowercase_tag), file.size(), file);
  };
  const auto best = std::ranges::min_element(files, {}, get_rank);
  if (best == files.end() || std::get<TagMatch>(get_rank(*best)) == TagMatch::none)
    return std::nullopt;
  return *best;
}

}  // namespace

std::vector<std::string> models_among(std::vector<std::string> files) {
  std::erase_if(files, [](const std::string& file) {
    return !is_first_gguf_part(file) || is_auxiliary_gguf(file);
  });
  std::ranges::sort(files);
  return files;
}

std::vector<std::string> files_under(const fs::path& folder) {
  std::vector<std::string> files;
  if (!fs::is_directory(folder)) return files;
  constexpr auto kOptions = fs::directory_options::skip_permission_denied;
  for (fs::recursive_directory_iterator entry(folder, kOptions), end; entry != end; ++entry) {
    if (entry.depth() > 0) entry.disable_recursion_pending();
    if (entry->is_regular_file()) files.push_back(entry->path().lexically_relative(folder));
  }
  return files;
}

std::optional<std::string> find_gguf(const std::vector<std::string>& files,
                                     const std::string& tag) {
  if (!tag.empty()) return find_tagged_gguf(files, tag);
  for (const char* default_tag : kDefaultGgufTags) {
    if (auto file = find_tagged_gguf(files, default_tag)) return file;
  }
  const std::vector<std::string> models = models_among(files);
  return models.empty() ? std::nullopt : std::optional(models.front());
}

std::string choose_gguf(const std::vector<std::string>& files, const std::string& tag) {
  if (const auto file = find_gguf(files, tag)) return *file;
  const std::vector<std::string> models = models_among(files);
  if (models.empty()) fail("it has no GGUF file of a model");
  fail("it has no GGUF file of type {:?}; after a colon, give the type or the name of one of {}",
       tag, models);
}

}  // namespace treadle::hub
