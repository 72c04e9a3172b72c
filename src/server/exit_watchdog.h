#pragma once

#include <chrono>
#include <memory>

namespace treadle {

/// Makes SIGTERM and SIGINT end the process, whatever its other threads are blocked on.
///
/// Until `allow_shutdown`, a signal ends it at once, with status 128 plus the signal's number; even
/// process 1 of a container, which ignores a signal that it does not handle. Afterwards the process
/// exits with status 0, `kGracePeriod` after the shutdown timeout or a second signal at the latest.
class ExitWatchdog {
 public:
  static constexpr std::chrono::seconds kGracePeriod{3};

  ExitWatchdog();
  ~ExitWatchdog();

  void allow_shutdown(std::chrono::seconds shutdown_timeout);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace treadle
