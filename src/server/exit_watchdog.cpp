#include "server/exit_watchdog.h"

#include <algorithm>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <thread>
#include <utility>

namespace treadle {

namespace asio = boost::asio;
using Clock = std::chrono::steady_clock;
using ErrorCode = boost::system::error_code;

struct ExitWatchdog::State {
  void wait_for_signal() {
    signals.async_wait([this](ErrorCode error, int signal) {
      if (error) return;
      if (!shutdown_timeout) std::_Exit(128 + signal);
      const auto timeout = std::exchange(*shutdown_timeout, {}) + kGracePeriod;
      deadline = std::min(deadline, Clock::now() + timeout);
      timer.expires_at(deadline);
      timer.async_wait([](ErrorCode cancelled) {
        if (!cancelled) std::_Exit(0);
      });
      wait_for_signal();
    });
  }

  asio::io_context context{1};
  asio::signal_set signals{context, SIGINT, SIGTERM};
  asio::steady_timer timer{context};
  std::optional<std::chrono::seconds> shutdown_timeout;
  Clock::time_point deadline = Clock::time_point::max();
  std::jthread thread;
};

ExitWatchdog::ExitWatchdog() : state_(std::make_unique<State>()) {
  state_->wait_for_signal();
  state_->thread = std::jthread([state = state_.get()] { state->context.run(); });
}

ExitWatchdog::~ExitWatchdog() { state_->context.stop(); }

void ExitWatchdog::allow_shutdown(std::chrono::seconds shutdown_timeout) {
  asio::post(state_->context, [state = state_.get(), shutdown_timeout] {
    state->shutdown_timeout = shutdown_timeout;
  });
}

}  // namespace treadle
