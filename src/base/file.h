#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>

namespace treadle {

/// A regular file, open for reading. Safe to read from many threads. Errors name the file.
class File {
 public:
  explicit File(std::filesystem::path path);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  size_t size() const { return size_; }
  int descriptor() const { return descriptor_; }

  /// Fills `out`, or throws.
  void read(size_t offset, std::span<std::byte> out) const;
  std::string read_text(size_t offset, size_t length) const;

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  size_t size_ = 0;
};

/// The whole of a file. One longer than `limit` bytes is refused.
std::string read_file(const std::filesystem::path& path, size_t limit);

}  // namespace treadle
