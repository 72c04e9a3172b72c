#pragma once

#include <memory>
#include <mutex>

#include "base/file.h"
#include "format/tensor.h"

namespace treadle {

/// A file of tensors, which is mapped into memory the first time that this is asked for.
class WeightFile : public File {
 public:
  using File::File;

  const std::byte* mapping() const;

 private:
  mutable std::once_flag mapped_;
  mutable std::shared_ptr<const void> mapping_;
};

/// The bytes of a file from `begin` on. Each read is a system call, and leaves no memory in use.
std::shared_ptr<const TensorData> file_data(std::shared_ptr<const WeightFile> file, size_t begin);

/// The same through the file's mapping, for data that is read in small pieces.
std::shared_ptr<const TensorData> mapped_data(std::shared_ptr<const WeightFile> file, size_t begin);

}  // namespace treadle
