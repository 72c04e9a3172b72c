#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>

namespace treadle::hub {

/// "13.8 GB", in powers of ten as the hub shows them.
std::string size_text(double bytes);

/// A download's progress: a line that is redrawn on stderr if that is a terminal, and then erased.
class Progress {
 public:
  Progress(std::string name, uint64_t done, uint64_t total);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  /// `byte_count` is negative when a file restarts. Thread-safe.
  void add_bytes(int64_t byte_count);

 private:
  using Clock = std::chrono::steady_clock;

  std::string name_;
  uint64_t first_;
  uint64_t done_;
  uint64_t total_;
  bool visible_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point drawn_;
  std::mutex mutex_;
};

}  // namespace treadle::hub
