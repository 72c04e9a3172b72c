#include "base/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace treadle {
namespace {

[[noreturn]] void fail_to_read(const std::filesystem::path& path, int code) {
  fail("cannot read {}: {}", path.string(), std::generic_category().message(code));
}

}  // namespace

File::File(std::filesystem::path path) : path_(std::move(path)) {
  // Asking for the size first refuses folders, and pipes, on which `open` would block.
  std::error_code error;
  size_ = std::filesystem::file_size(path_, error);
  if (error) fail_to_read(path_, error.value());
  descriptor_ = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) fail_to_read(path_, errno);
}

File::~File() { ::close(descriptor_); }

void File::read(size_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = ::pread(descriptor_, out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to_read(path_, errno);
    if (count == 0) fail("{} is truncated: there is no byte {}", path_.string(), offset);
    offset += count;
    out = out.subspan(count);
  }
}

std::string File::read_text(size_t offset, size_t length) const {
  std::string text(length, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string read_file(const std::filesystem::path& path, size_t limit) {
  const File file(path);
  if (file.size() > limit) {
    fail("{}: expected at most {} bytes, found {}", path.string(), limit, file.size());
  }
  return file.read_text(0, file.size());
}

}  // namespace treadle
