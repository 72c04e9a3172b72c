#include "server/connection.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <boost/asio/post.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/status.hpp>
#include <utility>

#include "base/machine.h"
#include "server/request_parser.h"

namespace treadle {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
using asio::ip::tcp;
using Clock = std::chrono::steady_clock;
using ErrorCode = boost::system::error_code;

constexpr size_t kReadBytes = size_t{64} << 10;
constexpr size_t kLargeBodyBytes = size_t{1} << 20;
constexpr auto kNever = Clock::time_point::max();
constexpr std::string_view kStatusPrefix = "HTTP/1.1 ";

int get_worker_count() { return std::clamp(usable_processors() / 2, 4, 16); }

/// The error for a request that the parser rejected, or nothing if the client has left.
std::optional<Refusal> describe_parse_error(ErrorCode error) {
  if (error == http::error::body_limit) {
    return Refusal(413, fmt::format("the body is over the limit of {} MiB", kMaxBodyBytes >> 20));
  }
  if (error == http::error::header_limit || error == http::error::buffer_overflow) {
    return Refusal(431,
                   fmt::format("the headers are over the limit of {} KiB", kMaxHeadBytes >> 10));
  }
  if (error.category() == make_error_code(http::error::bad_method).category() &&
      error != http::error::end_of_stream && error != http::error::partial_message) {
    return Refusal(400, "this is not valid HTTP: " + error.message());
  }
  return std::nullopt;
}

void advance_writer(HttpResponse& response) {
  try {
    if (!response.writer->advance(response)) return;
  } catch (const std::exception& error) {
    response.body = std::string();
    response.writer->fail(response, make_http_error(error));
  }
  response.writer.reset();
}

class HttpConnection final : public Connection,
                             public std::enable_shared_from_this<HttpConnection> {
 public:
  HttpConnection(ConnectionContext& context, tcp::socket socket)
      : context_(context), socket_(std::move(socket)) {
    ErrorCode ignored;  // The first read reports a connection that has failed.
    socket_.set_option(tcp::no_delay(true), ignored).clear();
    socket_.non_blocking(true, ignored).clear();
  }

  void start() {
    catch_errors([&] { read_head(); });
  }

  bool is_idle() const override { return idle_; }

  void tick(Clock::time_point now) override {
    if (now > deadline_ || (next_probe_ != kNever && is_reset())) return close();
    if (now >= next_probe_) catch_errors([&] { send_probe(); });
  }

  void interrupt() override {
    interrupted_ = true;
    catch_errors([&] { pump(); });
  }

  void close() override {
    const auto self = shared_from_this();
    closed_ = true;
    stop_source_.request_stop();
    job_.reset();
    response_.reset();
    active_.release();
    set_evictable(false);
    ErrorCode ignored;
    socket_.close(ignored).clear();
    context_.connections.erase(self);
  }

 private:
  /// A completion handler. All have one type, so each of Beast's operations is compiled once.
  struct Continuation {
    void operator()(ErrorCode error, size_t /*bytes*/) const {
      self->catch_errors([&] { (*self.*next)(error); });
    }
    std::shared_ptr<HttpConnection> self;
    void (HttpConnection::*next)(ErrorCode);
  };

  Continuation then(void (HttpConnection::*next)(ErrorCode)) { return {shared_from_this(), next}; }
  void set_timeout(Clock::duration timeout) { deadline_ = Clock::now() + timeout; }

  /// Calls `action` unless the connection is closed. An exception ends only this connection.
  void catch_errors(const auto& action) {
    try {
      if (!closed_) action();
    } catch (const std::exception& error) {
      close();
      spdlog::error("A connection was closed after an error: {}", error.what());
    }
  }

  void set_evictable(bool evictable) {
    auto& list = context_.evictable_connections;
    if (lru_iterator_) list.erase(*std::exchange(lru_iterator_, std::nullopt));
    if (evictable) lru_iterator_ = list.insert(list.end(), this);
  }

  // Reading a request.

  void read_head() {
    parser_.emplace();
    idle_ = true;
    set_evictable(true);
    set_timeout(context_.options.idle_timeout);
    http::async_read_header(socket_, input_, *parser_, then(&HttpConnection::on_head));
  }

  void on_head(ErrorCode error) {
    idle_ = false;
    HttpRequest& request = parser_->request;
    request.arrival = Clock::now();
    request.stop_token = stop_source_.get_token();
    if (error) return on_parse_error(error);
    try {
      parser_->check_codings();
      if (auto response = context_.service->screen(request)) return respond(std::move(*response));
      tenant_ = context_.service->get_tenant(request);
      active_ = context_.active_connections.reserve(tenant_, 1);
    } catch (const Error& rejection) {
      return reject(make_http_error(rejection));
    }
    set_evictable(false);
    body_memory_ = context_.options.body_memory.reserve(tenant_);

    set_timeout(context_.options.idle_timeout);
    parser_->eager(true);
    if (!parser_->expects_continue) return read_body({});
    write("HTTP/1.1 100 Continue\r\n\r\n", {}, {}, &HttpConnection::read_body);
  }

  /// Memory is charged as the body arrives, so a Content-Length alone takes none from others.
  void read_body(ErrorCode error) {
    if (error) return on_parse_error(error);
    // Beast reads no more at a time than the buffer has room for.
    const size_t body_size = parser_->request.body.size();
    if (!parser_->is_done()) input_.reserve(std::min(body_size, kReadBytes));
    try {
      body_memory_.resize(static_cast<int64_t>(body_size + input_.capacity()));
    } catch (const Error& rejection) {
      return reject(make_http_error(rejection));
    }
    if (parser_->is_done()) return handle_request();
    http::async_read_some(socket_, input_, *parser_, then(&HttpConnection::read_body));
  }

  void on_parse_error(ErrorCode error) {
    const std::optional<Refusal> rejection = describe_parse_error(error);
    rejection ? reject(*rejection) : close();
  }

  /// Responds to a request whose end may not have been read, and so cannot keep the connection.
  void reject(const Refusal& error) {
    rejected_ = true;
    std::string().swap(parser_->request.body);
    body_memory_.release();
    respond(context_.service->refuse(parser_->request, error));
  }

  // Handling it.

  void handle_request() {
    deadline_ = kNever;
    watch_input({});
    if (closed_) return;
    input_.shrink_to_fit();
    std::string body = std::exchange(parser_->request.body, {});
    WorkerPool& pool =
        body.size() > kLargeBodyBytes ? context_.large_request_workers : context_.request_workers;
    run_on(pool, [&service = *context_.service, request = parser_->request, body = std::move(body),
                  memory = std::move(body_memory_), wake = make_waker()]() mutable {
      request.body = std::move(body);
      return service.handle(std::move(request), std::move(wake));
    });
  }

  /// Calls `respond` with the result of `work`, which is never begun if the client leaves first.
  void run_on(WorkerPool& pool, std::move_only_function<HttpResponse()> work,
              void (HttpConnection::*next)(HttpResponse) = &HttpConnection::respond) {
    const auto result = std::make_shared<std::optional<HttpResponse>>();
    job_ = std::make_shared<WorkerPool::Job>(
        [result, work = std::move(work)]() mutable {
          try {
            *result = std::exchange(work, {})();
          } catch (const std::exception& error) {
            spdlog::error("A request was dropped after an error: {}", error.what());
          }
        },
        [result, next, self = shared_from_this()] {
          self->job_.reset();
          self->catch_errors([&] { *result ? (*self.*next)(std::move(**result)) : self->close(); });
        });
    pool.post(tenant_, job_);
  }

  Wake make_waker() {
    return [connection = weak_from_this(), &network = context_.network] {
      asio::post(network, [connection] {
        if (const auto self = connection.lock()) self->catch_errors([&] { self->pump(); });
      });
    };
  }

  // Detecting a disconnect.

  /// Buffers pipelined input while a request is in progress, until that input ends.
  void watch_input(ErrorCode error) {
    if (!error) input_.commit(socket_.read_some(input_.prepare(4096), error));
    if (error == asio::error::eof || input_.size() > kMaxHeadBytes) {
      probe_interval_ = std::chrono::seconds(1);
      return send_probe();
    }
    if (error && error != asio::error::would_block) return close();
    socket_.async_wait(tcp::socket::wait_read,
                       [self = shared_from_this(), exchange = exchange_count_](ErrorCode failure) {
                         if (exchange != self->exchange_count_) return;
                         self->catch_errors([&] { self->watch_input(failure); });
                       });
  }

  /// A client that has closed its socket looks like one that has only shut down its output, until
  /// data makes it reset the connection. Such data is an event stream's comment, or else the next
  /// byte of the status line, whose start is always the same.
  void send_probe() {
    next_probe_ = Clock::now() + probe_interval_;
    if (head_sent_) {
      if (!response_ || writing_) return;
      response_->body += ":\n\n";
      flush();
    } else if (sent_prefix_size_ < kStatusPrefix.size()) {
      ErrorCode ignored;
      sent_prefix_size_ +=
          socket_.write_some(asio::buffer(kStatusPrefix.substr(sent_prefix_size_, 1)), ignored);
      probe_interval_ *= 2;
    }
    if (is_reset()) close();
  }

  bool is_reset() const {
    ErrorCode error;
    std::ignore = socket_.remote_endpoint(error);
    return error.failed();
  }

  // Writing the response.

  void respond(HttpResponse response) {
    if (response.deferred) return run_on(context_.deferred_workers, std::move(response.deferred));
    response_ = std::move(response);
    pump();
  }

  /// Writes what the response has gained. While a write is stuck, tokens wait undecoded.
  void pump() {
    wake_pending_ = !response_ || writing_;
    if (wake_pending_) return;
    if (response_->writer && response_->writer->is_slow()) {
      auto advance = [response = *std::exchange(response_, std::nullopt)]() mutable {
        advance_writer(response);
        return std::move(response);
      };
      return run_on(context_.response_workers, std::move(advance), &HttpConnection::on_advanced);
    }
    if (response_->writer) advance_writer(*response_);
    flush();
  }

  void on_advanced(HttpResponse response) {
    response_ = std::move(response);
    flush();
    if (wake_pending_) pump();
  }

  /// Ends the response with an error, in place of what has not been sent.
  void fail_response(const Refusal& error) {
    if (!response_->writer && head_sent_) return close();
    if (!response_->writer) return respond(context_.service->refuse(parser_->request, error));
    std::exchange(response_->writer, nullptr)->fail(*response_, error);
    flush();
  }

  void flush() {
    HttpResponse& response = *response_;
    if (response.writer && interrupted_) {
      return fail_response({503, "the server shut down before the reply was finished"});
    }
    const bool complete = !response.writer;
    if (!complete && !response.event_stream) return;
    if (std::ssize(response.body) > Budget::kSmallAmount) {
      try {
        output_memory_ =
            context_.options.response_memory.reserve(tenant_, std::ssize(response.body));
      } catch (const Error& error) {
        response.body = std::string();
        return fail_response(make_http_error(error));
      }
    }

    const bool chunked = response.event_stream && parser_->version > 10;
    std::string prefix, suffix;
    if (!std::exchange(head_sent_, true)) {
      prefix = format_head(response, chunked).substr(sent_prefix_size_);
    }
    if (parser_->is_head_request) response.body.clear();
    if (chunked && !response.body.empty()) {
      fmt::format_to(std::back_inserter(prefix), "{:x}\r\n", response.body.size());
      suffix = "\r\n";
    }
    if (chunked && complete) suffix += "0\r\n\r\n";
    if (prefix.empty() && response.body.empty() && !complete) return;

    writing_ = true;
    set_timeout(context_.options.idle_timeout);
    write(std::move(prefix), std::exchange(response.body, {}), std::move(suffix),
          &HttpConnection::on_written);
  }

  void write(std::string prefix, std::string body, std::string suffix,
             void (HttpConnection::*next)(ErrorCode)) {
    output_ = {std::move(prefix), std::move(body), std::move(suffix)};
    const std::array<asio::const_buffer, 3> buffers = {
        asio::buffer(output_[0]), asio::buffer(output_[1]), asio::buffer(output_[2])};
    asio::async_write(socket_, buffers, then(next));
  }

  std::string format_head(const HttpResponse& response, bool chunked) {
    keep_alive_ = !rejected_ && parser_->is_done() && parser_->keep_alive() && !context_.draining &&
                  (chunked || !response.event_stream);
    const std::string_view reason = http::obsolete_reason(http::int_to_status(response.status));
    std::string head =
        fmt::format("{}{} {}\r\n{}Connection: {}\r\n", kStatusPrefix, response.status, reason,
                    response.headers, keep_alive_ ? "keep-alive" : "close");
    if (response.event_stream) {
      head += "Content-Type: text/event-stream\r\nCache-Control: no-cache\r\n";
      head += "X-Accel-Buffering: no\r\n";
      if (chunked) head += "Transfer-Encoding: chunked\r\n";
    } else {
      head += fmt::format("Content-Type: {}\r\nContent-Length: {}\r\n", response.content_type,
                          response.body.size());
      head += "X-Content-Type-Options: nosniff\r\n";
    }
    return head + "\r\n";
  }

  void on_written(ErrorCode error) {
    if (error) return close();
    writing_ = false;
    deadline_ = kNever;
    std::string().swap(output_[1]);
    output_memory_.release();
    if (response_->writer) return pump();

    response_.reset();
    active_.release();
    head_sent_ = false;
    sent_prefix_size_ = 0;
    next_probe_ = kNever;
    ++exchange_count_;
    socket_.cancel(error).clear();
    if (keep_alive_ && !context_.draining) return read_head();
    socket_.shutdown(tcp::socket::shutdown_send, error).clear();
    set_evictable(true);
    set_timeout(std::chrono::seconds(2));
    discard_input({});
  }

  /// Closing with input unread would reset the connection, and the client could lose the response.
  void discard_input(ErrorCode error) {
    if (error) return close();
    thread_local std::array<char, kReadBytes> discarded;
    input_ = beast::flat_buffer();
    socket_.async_read_some(asio::buffer(discarded), then(&HttpConnection::discard_input));
  }

  ConnectionContext& context_;
  tcp::socket socket_;
  std::stop_source stop_source_;  ///< Stopped when the connection closes.
  std::optional<std::list<Connection*>::iterator> lru_iterator_;
  Clock::time_point deadline_ = kNever;
  bool closed_ = false;
  bool idle_ = true;
  bool interrupted_ = false;
  uint64_t exchange_count_ = 0;  ///< Responses completed.

  beast::flat_buffer input_{2 * kReadBytes};
  std::optional<RequestParser> parser_;
  int tenant_ = 0;
  Reservation active_;
  Reservation body_memory_;
  bool rejected_ = false;
  std::shared_ptr<WorkerPool::Job> job_;

  Clock::time_point next_probe_ = kNever;
  Clock::duration probe_interval_{};
  size_t sent_prefix_size_ = 0;  ///< The bytes of `kStatusPrefix` that went out as probes.

  std::optional<HttpResponse> response_;  ///< Absent while a worker has it.
  std::array<std::string, 3> output_;     ///< The write in progress.
  Reservation output_memory_;
  bool head_sent_ = false;
  bool writing_ = false;
  bool wake_pending_ = false;
  bool keep_alive_ = false;
};

}  // namespace

ConnectionContext::ConnectionContext(const HttpOptions& options)
    : options(options),
      request_workers(network, get_worker_count(), options.tenant_count),
      large_request_workers(network, 2, options.tenant_count),
      deferred_workers(network, get_worker_count(), options.tenant_count),
      response_workers(network, get_worker_count(), options.tenant_count) {}

void start_connection(ConnectionContext& context, tcp::socket socket) {
  const auto connection = std::make_shared<HttpConnection>(context, std::move(socket));
  context.connections.insert(connection);
  connection->start();
}

}  // namespace treadle
