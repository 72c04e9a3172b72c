#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "treadle/types.h"

namespace treadle::hub {

/// A failure that may pass: no connection, a broken one, or a busy server.
class TransientError : public Error {
 public:
  explicit TransientError(const std::string& message, std::chrono::seconds retry_delay = {})
      : Error(message), retry_delay_(retry_delay) {}

  /// How long the server asked the client to wait before retrying.
  std::chrono::seconds get_retry_delay() const { return retry_delay_; }

 private:
  std::chrono::seconds retry_delay_;
};

struct Url {
  /// Accepts http and https.
  static Url parse(std::string_view text);
  /// Where a Location header in a reply from this URL leads.
  Url follow(std::string_view location) const;
  /// "scheme://host:port", which holds no secret and so can be shown.
  std::string origin() const;

  std::string scheme;
  std::string credentials;  ///< "user:password", or empty.
  std::string host;
  int port = 0;
  std::string target;  ///< The path and the query, still percent-encoded.
};

std::string percent_encode(const std::string& text);

/// A reply whose body has not been read yet.
struct Response {
  bool is_redirect() const { return status / 100 == 3 && !header("Location").empty(); }
  /// The delay in `Retry-After`, as seconds or a date, or else in the hub's `RateLimit`. 0 if none.
  std::chrono::seconds get_retry_delay() const;

  int status = 0;
  /// Empty if there is no such header.
  std::function<std::string(const char* name)> header;
  /// The number of bytes read, which is 0 once the body has ended or broken off.
  std::function<size_t(std::span<char> buffer)> read;
};

/// Sends single requests, through a proxy if the environment names one. Follows no redirects.
class HttpClient {
 public:
  HttpClient(int connect_seconds, int read_seconds);
  ~HttpClient();

  /// Throws TransientError if there is no reply.
  Response send(const char* method, const Url& url,
                const std::map<std::string, std::string>& headers);

 private:
  struct Route;
  Route& route_to(const Url& url);

  int connect_seconds_;
  int read_seconds_;
  std::map<std::string, std::unique_ptr<Route>> routes_;
};

}  // namespace treadle::hub
