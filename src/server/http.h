#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "base/budget.h"
#include "server/service.h"

namespace treadle {

inline constexpr size_t kMaxHeadBytes = size_t{16} << 10;
inline constexpr size_t kMaxBodyBytes = size_t{16} << 20;
inline constexpr size_t kMaxConnections = 32768;  ///< Fewer if the limit on open files is lower.

struct HttpOptions {
  std::string host;
  uint16_t port = 0;
  /// For a request's head, for its body, and for each write of the response.
  std::chrono::seconds idle_timeout{};
  std::chrono::seconds shutdown_timeout{};
  int tenant_count = 1;
  Budget body_memory;      ///< For bodies, from their first byte until they have been handled.
  Budget response_memory;  ///< For responses, until they have been written.
};

/// HTTP/1.1 with server-sent events. One thread does all of the networking, and workers take the
/// requests that have bodies and the responses that are large, so that neither stalls a stream.
class HttpServer {
 public:
  /// Takes the port, but refuses connections until `run`.
  explicit HttpServer(const HttpOptions& options);
  ~HttpServer();

  bool is_loopback() const;
  uint16_t port() const;

  /// Serves until SIGTERM or SIGINT, or until `healthy`, which is asked a few times a second, says
  /// no. Responses in progress then get the shutdown timeout to finish, or until a second signal.
  /// Those that have not finished by then end with an error.
  void run(HttpService& service, std::function<bool()> healthy);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace treadle
