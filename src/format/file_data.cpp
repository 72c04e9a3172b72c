#include "format/file_data.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "base/error.h"

namespace treadle {
namespace {

class FileData : public TensorData {
 public:
  FileData(std::shared_ptr<const WeightFile> file, size_t begin, bool mapped)
      : file_(std::move(file)), begin_(begin), mapped_(mapped) {}

  void read(size_t offset, std::span<std::byte> out) const override {
    if (!mapped_) return file_->read(begin_ + offset, out);
    std::memcpy(out.data(), file_->mapping() + begin_ + offset, out.size());
  }

 private:
  std::shared_ptr<const WeightFile> file_;
  size_t begin_;
  bool mapped_;
};

}  // namespace

const std::byte* WeightFile::mapping() const {
  std::call_once(mapped_, [this] {
    void* start = mmap(nullptr, size(), PROT_READ, MAP_PRIVATE, descriptor(), 0);
    if (start == MAP_FAILED) fail("cannot map {}: {}", path().string(), std::strerror(errno));
    mapping_ = {start, [length = size()](void* mapped) { munmap(mapped, length); }};
  });
  return static_cast<const std::byte*>(mapping_.get());
}

std::shared_ptr<const TensorData> file_data(std::shared_ptr<const WeightFile> file, size_t begin) {
  return std::make_shared<FileData>(std::move(file), begin, false);
}

std::shared_ptr<const TensorData> mapped_data(std::shared_ptr<const WeightFile> file,
                                              size_t begin) {
  return std::make_shared<FileData>(std::move(file), begin, true);
}

}  // namespace treadle
