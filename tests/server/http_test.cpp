#include "server/http.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <deque>
#include <future>
#include <thread>
#include <utility>

namespace treadle {
namespace {

void await(const auto& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

class Client {
 public:
  Client(uint16_t port, std::string_view path) {
    const sockaddr_in address{
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    await([&] {
      return connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
    });
    const std::string request = fmt::format("POST {} HTTP/1.1\r\nContent-Length: 0\r\n\r\n", path);
    EXPECT_EQ(write(socket_, request.data(), request.size()), std::ssize(request));
  }
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client() { close(socket_); }

  void leave() { close(std::exchange(socket_, -1)); }

 private:
  int socket_ = socket(AF_INET, SOCK_STREAM, 0);
};

/// Defers every answer, as the API does for a new grammar, and holds the workers until released.
struct SlowService : HttpService {
  std::optional<HttpResponse> screen(const HttpRequest& /*request*/) override { return {}; }
  int get_tenant(const HttpRequest& request) const override { return request.path == "/other"; }
  HttpResponse refuse(const HttpRequest& /*request*/, const Refusal& /*refusal*/) override {
    return {};
  }
  HttpResponse handle(HttpRequest request, Wake /*wake*/) override {
    if (request.path == "/left") left_token = request.stop_token;
    ++handled;
    return {.deferred = [this, path = request.path] {
      ++(path == "/left" ? begun_for_nobody : path == "/other" ? begun_for_other : begun);
      await([&] { return released.load(); });
      return HttpResponse();
    }};
  }

  std::atomic<int> handled = 0;
  std::atomic<int> begun = 0;
  std::atomic<int> begun_for_nobody = 0;
  std::atomic<int> begun_for_other = 0;
  std::stop_token left_token;
  std::atomic<bool> released = false;
};

TEST(HttpServer, QueuedWorkDelaysNoOtherTenantAndIsDroppedWhenItsClientLeaves) {
  constexpr int kFarMoreThanTheWorkers = 40;
  constexpr std::chrono::seconds kLong(600);
  SlowService service;
  HttpServer server(
      {.host = "127.0.0.1", .idle_timeout = kLong, .shutdown_timeout = kLong, .tenant_count = 2});
  std::atomic<bool> healthy = true;
  auto serving =
      std::async(std::launch::async, [&] { server.run(service, [&] { return healthy.load(); }); });

  std::deque<Client> clients;
  const auto send = [&](std::string_view path) {
    clients.emplace_back(server.port(), path);
    await([&] { return service.handled == std::ssize(clients); });
  };
  for (int i = 0; i < kFarMoreThanTheWorkers; ++i) send("/stays");
  send("/left");
  send("/stays");
  clients[clients.size() - 2].leave();
  await([&] { return service.left_token.stop_requested(); });
  send("/other");
  await([&] { return service.begun_for_other == 1; });
  service.released = true;
  await([&] { return service.begun == std::ssize(clients) - 2; });
  clients.clear();
  healthy = false;
  serving.get();
  EXPECT_EQ(service.begun_for_nobody, 0);
}

}  // namespace
}  // namespace treadle
