#include "server/api.h"

#include <gmock/gmock.h>

#include <future>
#include <thread>

#include "server/text_model.h"
#include "support/test_executor.h"

namespace treadle {
namespace {

struct Service {
  explicit Service(test::TestExecutorOptions executor = {}, const EngineOptions& options = {})
      : pipeline{make_text_model(), {}, Engine(make_executor(std::move(executor)), options)} {}

  static std::unique_ptr<Executor> make_executor(test::TestExecutorOptions options) {
    options.vocabulary = kTestVocabulary;
    return std::make_unique<test::TestExecutor>(options);
  }

  HttpResponse complete(std::string_view fields) {
    const std::string body = fmt::format(R"({{"prompt": "a", {}}})", fields);
    return api.handle({.method = "POST", .path = "/v1/completions", .body = body}, [] {});
  }

  void await_health(int status) {
    while (api.screen({.method = "GET", .path = "/health"})->status != status) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  Pipeline pipeline;
  Api api{pipeline, {"m"}, Access({}, {}, true)};
};

TEST(Api, HealthFollowsTheEnginesProgress) {
  std::promise<void> release;
  const auto hang = [released = release.get_future().share()](const Step&) { released.wait(); };
  Service service({.before_step = hang}, {.step_timeout = std::chrono::milliseconds(20)});
  service.await_health(200);
  const HttpResponse stuck = service.complete(R"("max_tokens": 1)");
  service.await_health(503);
  EXPECT_THAT(service.api.screen({.method = "GET", .path = "/health"})->body,
              testing::HasSubstr("a step has run for more than 0.02 s"));
  release.set_value();
  service.await_health(200);
}

TEST(Api, OnlyRequestsWithANewGrammarWaitForTheCompilersWorkers) {
  Service service;
  EXPECT_TRUE(service.complete(R"("max_tokens": 1)").writer);
  EXPECT_TRUE(service.complete(R"("guided_regex": "a+")").deferred().writer);
  EXPECT_TRUE(service.complete(R"("guided_regex": "a+")").writer);

  const std::string huge = fmt::format(R"({{"const": "{}"}})", std::string(1 << 20, 'a'));
  for (const std::string schema : {huge.c_str(), R"({"type": "colour"})", R"("{")"}) {
    EXPECT_EQ(service.complete(R"("guided_json": )" + schema).deferred().status, 400);
  }
}

TEST(Api, ADisconnectCancelsTheCompilation) {
  Service service;
  std::stop_source connection;
  HttpResponse response = service.api.handle({.method = "POST",
                                              .path = "/v1/completions",
                                              .body = R"({"prompt": "a", "guided_regex": "a+"})",
                                              .stop_token = connection.get_token()},
                                             [] {});
  connection.request_stop();
  EXPECT_THAT(response.deferred().body, testing::HasSubstr("cancelled"));
}

}  // namespace
}  // namespace treadle
