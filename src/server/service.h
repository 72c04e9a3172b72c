#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>

#include "treadle/types.h"

namespace treadle {

/// Headers that were not sent are empty.
struct HttpRequest {
  std::string method;  ///< HEAD is given as GET.
  std::string path;    ///< Without the query.
  std::string host;
  std::string origin;
  std::string authorization;
  std::string api_key;            ///< X-Api-Key
  std::string requested_headers;  ///< Access-Control-Request-Headers
  std::string body;
  std::stop_token stop_token;  ///< Stopped when the client goes away.
  std::chrono::steady_clock::time_point arrival = std::chrono::steady_clock::now();
};

struct HttpResponse;
class Refusal;
struct Reply;

/// Has a response's writer advanced. May be called from any thread.
using Wake = std::function<void()>;

/// Makes a body that takes time. It is destroyed as soon as the client goes away.
class BodyWriter {
 public:
  virtual ~BodyWriter() = default;

  /// Adds what is new to the body, without blocking, and returns whether that completes it. Unless
  /// the response is an event stream, nothing has been sent yet and the status may still change.
  virtual bool advance(HttpResponse& response) = 0;
  /// Completes the body with an error, in place of what is left.
  virtual void fail(HttpResponse& response, const Refusal& failure) = 0;
  /// Whether the next `advance` may take milliseconds, and so belongs on a worker.
  virtual bool is_slow() const = 0;
};

struct HttpResponse {
  int status = 200;
  std::string headers;  ///< Whole lines, beyond those that describe the body.
  std::string body;
  std::string_view content_type = "application/json";  ///< Unless it is an event stream.
  bool event_stream = false;
  std::unique_ptr<BodyWriter> writer;  ///< Null if the body is complete.
  /// If set, makes the real response, on workers kept for jobs that may take a second.
  std::move_only_function<HttpResponse()> deferred;
};

/// A request is refused with this status. Other InvalidArguments mean 400.
class Refusal : public InvalidArgument {
 public:
  /// `field` is the part of the request at fault and `code` a word for programs, if there is one.
  Refusal(int status, const std::string& message, std::string field = {}, std::string code = {})
      : InvalidArgument(message), status(status), field(std::move(field)), code(std::move(code)) {}

  int status;
  std::string field;
  std::string code;
};

/// The status for an exception: its own, 400 for InvalidArgument, 429 for Overloaded, or else 500.
Refusal make_http_error(const std::exception& error);
/// Likewise for the update that ended a choice, unless it finished normally.
std::optional<Refusal> find_http_error(const Reply& reply);

/// What an HttpServer serves. No method throws.
class HttpService {
 public:
  virtual ~HttpService() = default;

  /// Sees each request before its body is read, on the network thread, and may answer it there.
  virtual std::optional<HttpResponse> screen(const HttpRequest& request) = 0;
  /// The tenant of a request that `screen` has passed.
  virtual int get_tenant(const HttpRequest& request) const = 0;
  /// Answers the others, on any worker.
  virtual HttpResponse handle(HttpRequest request, Wake wake) = 0;
  /// Words the server's own refusal of a request, of which it may have read only a part.
  virtual HttpResponse refuse(const HttpRequest& request, const Refusal& refusal) = 0;
};

}  // namespace treadle
