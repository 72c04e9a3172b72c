#include "server/http.h"

#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <algorithm>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <ranges>
#include <utility>
#include <vector>

#include "base/error.h"
#include "server/connection.h"

namespace treadle {

namespace asio = boost::asio;
using asio::ip::tcp;
using Clock = std::chrono::steady_clock;
using ErrorCode = boost::system::error_code;

namespace {

/// Raises the limit on open files, whose usual 1,024 is fewer than the streams that one GPU can
/// feed. Returns the number of connections that it leaves room for.
size_t raise_connection_limit() {
  constexpr rlim_t kOtherFileCount = 128;
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = std::min<rlim_t>(files.rlim_max, kMaxConnections + kOtherFileCount);
  setrlimit(RLIMIT_NOFILE, &files);
  getrlimit(RLIMIT_NOFILE, &files);
  return files.rlim_cur - std::min(kOtherFileCount, files.rlim_cur / 2);
}

}  // namespace

class HttpServer::State {
 public:
  explicit State(const HttpOptions& options);
  void run(HttpService& service, std::function<bool()> healthy);
  bool is_loopback() const { return endpoint_.address().is_loopback(); }
  uint16_t port() const { return endpoint_.port(); }

 private:
  void accept();
  bool evict_connection();
  void await_signal();
  void tick();
  void drain(Clock::duration allowed);

  ConnectionContext context_;
  std::function<bool()> healthy_;
  size_t max_connections_ = 0;

  tcp::acceptor acceptor_{context_.network};
  tcp::endpoint endpoint_;
  asio::signal_set signals_{context_.network};
  /// One timer watches every deadline, so that a write costs no timer operation.
  asio::steady_timer ticker_{context_.network};
  bool accepting_ = false;
  std::optional<Clock::time_point> drain_deadline_;
};

HttpServer::State::State(const HttpOptions& options) : context_(options) {
  try {
    const auto found =
        tcp::resolver(context_.network).resolve(options.host, std::to_string(options.port));
    // Of the addresses of a name such as localhost, every client tries the IPv4 one.
    const auto v4 = std::find_if(found.begin(), found.end(), [](const auto& entry) {
      return entry.endpoint().address().is_v4();
    });
    endpoint_ = *(v4 == found.end() ? found.begin() : v4);
    acceptor_.open(endpoint_.protocol());
    acceptor_.set_option(tcp::acceptor::reuse_address(true));
    acceptor_.bind(endpoint_);
    endpoint_ = acceptor_.local_endpoint();
  } catch (const boost::system::system_error& error) {
    fail("cannot listen on {} port {}: {}", options.host, options.port, error.code().message());
  }
}

void HttpServer::State::run(HttpService& service, std::function<bool()> healthy) {
  context_.service = &service;
  healthy_ = std::move(healthy);

  // Requests in progress leave an eighth of the connections to new ones, and so to health checks.
  max_connections_ = raise_connection_limit();
  context_.active_connections =
      Budget(static_cast<int64_t>(max_connections_ - max_connections_ / 8),
             context_.options.tenant_count, "connections", "the limit on active connections");

  signals_.add(SIGINT);
  signals_.add(SIGTERM);
  acceptor_.listen();
  acceptor_.non_blocking(true);
  const std::string address = endpoint_.address().to_string();
  spdlog::info("Serving on http://{}:{}",
               endpoint_.address().is_v6() ? "[" + address + "]" : address, endpoint_.port());
  await_signal();
  tick();
  context_.network.run();
}

void HttpServer::State::accept() {
  acceptor_.async_accept([this](ErrorCode error, tcp::socket socket) {
    // After any other error, wait for the next tick.
    const bool out_of_files = error == asio::error::no_descriptors;
    accepting_ = acceptor_.is_open() && (!error || (out_of_files && evict_connection()));
    if (!accepting_) return;
    // A turn of a busy event loop is long, so one connection per turn would leave a burst waiting.
    // A batch is too small to evict its own first connection.
    for (size_t count = 1; !error; ++count) {
      if (context_.connections.size() >= max_connections_) evict_connection();
      start_connection(context_, std::move(socket));
      if (count >= max_connections_ / 32) break;
      socket = acceptor_.accept(error);
    }
    accept();
  });
}

bool HttpServer::State::evict_connection() {
  if (context_.evictable_connections.empty()) return false;
  context_.evictable_connections.front()->close();
  return true;
}

void HttpServer::State::await_signal() {
  signals_.async_wait([this](ErrorCode error, int /*signal*/) {
    if (error || (drain_deadline_ && context_.connections.empty())) return;
    drain(drain_deadline_ ? std::chrono::seconds(0) : context_.options.shutdown_timeout);
    await_signal();
  });
}

void HttpServer::State::drain(Clock::duration allowed) {
  if (!drain_deadline_) spdlog::info("Shutting down once the replies in progress have finished");
  drain_deadline_ =
      std::min(Clock::now() + allowed, drain_deadline_.value_or(Clock::time_point::max()));
  context_.draining = true;
  acceptor_.close();
}

void HttpServer::State::tick() {
  if (!healthy_() && !drain_deadline_) drain(context_.options.shutdown_timeout);
  if (!drain_deadline_ && !std::exchange(accepting_, true)) accept();

  constexpr std::chrono::seconds kTimeToSendErrors(1);
  const Clock::time_point now = Clock::now();
  for (const auto& connection : std::ranges::to<std::vector>(context_.connections)) {
    if (drain_deadline_ && now >= *drain_deadline_) connection->interrupt();
    const bool drained =
        drain_deadline_ && (connection->is_idle() || now >= *drain_deadline_ + kTimeToSendErrors);
    drained ? connection->close() : connection->tick(now);
  }

  // With no timer and no signal to wait for, the network thread runs out of work and returns.
  if (drain_deadline_ && context_.connections.empty()) return signals_.cancel();
  ticker_.expires_after(std::chrono::milliseconds(200));
  ticker_.async_wait([this](ErrorCode) { tick(); });
}

HttpServer::HttpServer(const HttpOptions& options) : state_(std::make_unique<State>(options)) {}
HttpServer::~HttpServer() = default;

bool HttpServer::is_loopback() const { return state_->is_loopback(); }

uint16_t HttpServer::port() const { return state_->port(); }

void HttpServer::run(HttpService& service, std::function<bool()> healthy) {
  state_->run(service, std::move(healthy));
}

}  // namespace treadle
