#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace treadle::hub {

inline constexpr std::array kDefaultGgufTags{"Q4_K_M", "Q4_K", "Q8_0"};

/// The names of the files under a folder, relative to it. None if there is no such folder.
std::vector<std::string> files_under(const std::filesystem::path& folder);

/// The GGUF files and first parts in `files` that are models, sorted by name. Image encoders,
/// importance matrices and draft models are excluded by name, as llama.cpp does.
std::vector<std::string> models_among(std::vector<std::string> files);

/// The GGUF file, or its first part, that `tag` names: a type such as "Q4_K_M" in either case, or
/// the file's own name. An empty tag selects llama.cpp's default: the first of
/// `kDefaultGgufTags` that matches, or else the first model.
std::optional<std::string> find_gguf(const std::vector<std::string>& files, const std::string& tag);

/// The same, but throws, with the choices, if no file matches.
std::string choose_gguf(const std::vector<std::string>& files, const std::string& tag);

}  // namespace treadle::hub
