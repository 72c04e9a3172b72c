#pragma once

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

namespace treadle {

/// A temporary folder of files, given as names and contents.
struct Folder {
  Folder(std::initializer_list<std::pair<std::string, std::string>> files) {
    std::filesystem::create_directories(path);
    for (const auto& [name, content] : files) std::ofstream(path / name) << content;
  }
  ~Folder() { std::filesystem::remove_all(path); }

  std::filesystem::path path = fmt::format("{}chat-{}", testing::TempDir(), getpid());
};

}  // namespace treadle
