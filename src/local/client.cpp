#include "local/client.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <limits>
#include <system_error>
#include <tuple>
#include <utility>

#include "base/error.h"

namespace treadle {
namespace {

Pipeline start_unlimited(const ModelFlags& flags) {
  LoadedModel loaded = load_model(flags);
  loaded.engine_options.max_waiting = std::numeric_limits<int>::max();
  return start_pipeline(std::move(loaded));
}

}  // namespace

LocalServer::LocalServer(const ModelFlags& flags, std::vector<std::string> names)
    : pipeline(start_unlimited(flags)),
      api(pipeline, std::move(names), Access({}, {}, /*loopback=*/true)) {}

LocalClient::LocalClient(LocalServer& server) : api_(server.api) {
  if (::pipe(pipe_.data()) != 0)
    fail("cannot make a pipe: {}", std::generic_category().message(errno));
  for (const int end : pipe_) ::fcntl(end, F_SETFD, FD_CLOEXEC);
}

LocalClient::~LocalClient() {
  responses_.clear();  // Until they are gone, they may wake this.
  for (const int end : pipe_) ::close(end);
}

void LocalClient::send(uint64_t id, std::string path, std::string body) {
  HttpResponse response =
      api_.handle({.method = "POST", .path = std::move(path), .body = std::move(body)},
                  [this, id] { wake(id); });
  if (response.deferred) response = std::exchange(response.deferred, {})();
  {
    const std::scoped_lock lock(responses_mutex_);
    responses_.emplace(id, std::move(response));
  }
  wake(id);
}

void LocalClient::cancel(uint64_t id) {
  const std::scoped_lock lock(responses_mutex_);
  responses_.erase(id);
}

std::vector<LocalClient::Piece> LocalClient::receive(std::chrono::milliseconds patience) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + patience;
  while (true) {
    std::vector<Piece> pieces = advance_woken();
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    if (!pieces.empty() || left.count() <= 0) return pieces;
    pollfd readable{.fd = descriptor(), .events = POLLIN};
    ::poll(&readable, 1, static_cast<int>(left.count()));
  }
}

void LocalClient::wake(uint64_t id) {
  const std::scoped_lock lock(woken_mutex_);
  if (woken_.empty()) std::ignore = ::write(pipe_[1], "", 1);
  woken_.push_back(id);
}

std::vector<LocalClient::Piece> LocalClient::advance_woken() {
  std::vector<uint64_t> woken;
  {
    const std::scoped_lock lock(woken_mutex_);
    if (char byte = 0; !woken_.empty()) std::ignore = ::read(pipe_[0], &byte, 1);
    woken.swap(woken_);
  }
  std::vector<Piece> pieces;
  const std::scoped_lock lock(responses_mutex_);
  for (const uint64_t id : woken) {
    const auto found = responses_.find(id);
    if (found == responses_.end()) continue;
    HttpResponse& response = found->second;
    const bool last = !response.writer || response.writer->advance(response);
    if (last || (response.event_stream && !response.body.empty())) {
      pieces.push_back({id, response.status, std::exchange(response.body, {}), last});
    }
    if (last) responses_.erase(found);
  }
  return pieces;
}

}  // namespace treadle
