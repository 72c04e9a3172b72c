#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>

namespace treadle {

/// Processors that this process may keep busy, given its affinity and its control groups' quotas.
/// `root` is where /proc and /sys are.
int usable_processors(const std::filesystem::path& root = "/");

/// Bytes that this process can still take without swapping or passing a control group's limit.
int64_t available_memory(const std::filesystem::path& root = "/");

/// Asks the system to let this process use AMX. False if the processor or the system lacks it.
bool enable_matrix_tiles();

struct Unmapper {
  size_t bytes = 0;
  void operator()(void* memory) const;
};

/// Zero-filled, page-aligned memory that is taken from the system only as it is first written.
template <class T>
using LazyArray = std::unique_ptr<T[], Unmapper>;

enum class Usage {
  sparse,  ///< Parts may never be written.
  dense,   ///< It fills from the start, so huge pages waste little.
};

void* map_zeros(size_t bytes, Usage usage);

template <class T>
LazyArray<T> make_lazy_array(size_t count, Usage usage = Usage::sparse) {
  if (count == 0) return nullptr;
  const size_t bytes = count * sizeof(T);
  return {static_cast<T*>(map_zeros(bytes, usage)), Unmapper{bytes}};
}

}  // namespace treadle
