#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <chrono>
#include <list>
#include <memory>
#include <unordered_set>

#include "server/http.h"
#include "server/worker_pool.h"

namespace treadle {

/// One client's socket. It reads a request, has it handled, writes the response as it grows, and
/// begins again. Only the network thread calls it, and no method throws.
class Connection {
 public:
  virtual ~Connection() = default;

  /// Whether no request is in progress.
  virtual bool is_idle() const = 0;
  /// Enforces its timeouts. Call it a few times a second.
  virtual void tick(std::chrono::steady_clock::time_point now) = 0;
  /// Has the response end with an error, unless it is complete.
  virtual void interrupt() = 0;
  virtual void close() = 0;
};

/// What the connections of one server share.
struct ConnectionContext {
  explicit ConnectionContext(const HttpOptions& options);

  const HttpOptions options;
  HttpService* service = nullptr;
  bool draining = false;

  boost::asio::io_context network{1};
  WorkerPool request_workers;
  /// Megabytes of text take seconds and much memory to encode, so few are taken at a time.
  WorkerPool large_request_workers;
  WorkerPool deferred_workers;
  WorkerPool response_workers;

  std::unordered_set<std::shared_ptr<Connection>> connections;
  /// One for each connection that has an authenticated request in progress.
  Budget active_connections;
  /// The other connections, the least recently used first.
  std::list<Connection*> evictable_connections;
};

/// Adds a connection to `context`, from which it removes itself when it closes.
void start_connection(ConnectionContext& context, boost::asio::ip::tcp::socket socket);

}  // namespace treadle
