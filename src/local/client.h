#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "local/load.h"
#include "server/api.h"

namespace treadle {

/// A model behind the server's routes, for callers in this process. Its queue has no limit.
struct LocalServer {
  /// `names` are those that a request may give as its model.
  LocalServer(const ModelFlags& flags, std::vector<std::string> names);

  Pipeline pipeline;
  Api api;
};

/// Requests in flight to a LocalServer, which must outlive it. Safe to use from many threads.
class LocalClient {
 public:
  /// A whole response, or some whole events of a stream.
  struct Piece {
    uint64_t id = 0;
    int status = 0;
    std::string body;
    bool last = false;
  };

  explicit LocalClient(LocalServer& server);
  LocalClient(const LocalClient&) = delete;
  LocalClient& operator=(const LocalClient&) = delete;
  /// Cancels what has not finished.
  ~LocalClient();

  /// Posts a JSON body, under an id that is not in flight. A refusal comes as its response.
  void send(uint64_t id, std::string path, std::string body);
  void cancel(uint64_t id);
  /// What has come since the last call. If nothing has, waits up to `patience` for something.
  std::vector<Piece> receive(std::chrono::milliseconds patience);
  /// For an event loop: it is readable when `receive` has work to do.
  int descriptor() const { return pipe_[0]; }

 private:
  void wake(uint64_t id);
  std::vector<Piece> advance_woken();

  Api& api_;
  std::array<int, 2> pipe_{};  ///< Holds one byte while `woken_` is not empty.
  std::mutex woken_mutex_;     ///< The engine's thread takes this one, and never the other.
  std::vector<uint64_t> woken_;
  std::mutex responses_mutex_;
  std::unordered_map<uint64_t, HttpResponse> responses_;
};

}  // namespace treadle
