#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <ranges>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/terminal.h"
#include "commands.h"
#include "server/api.h"
#include "server/exit_watchdog.h"
#include "server/http.h"

namespace treadle {
namespace {

using Clock = std::chrono::steady_clock;

/// The flags' keys and the environment's. vLLM's variable counts, so that a server that was locked
/// is never opened by a change of program.
std::vector<std::string> read_api_keys(std::vector<std::string> keys) {
  constexpr std::string_view kWhitespace = " \t\r\n";
  const char* set_variable = nullptr;
  for (const char* variable : {"VLLM_API_KEY", "TREADLE_API_KEY"}) {
    const char* value = std::getenv(variable);
    if (value == nullptr) continue;
    set_variable = variable;
    for (const auto part : std::string_view(value) | std::views::split(',')) {
      const std::string_view key(part);
      const size_t start = key.find_first_not_of(kWhitespace);
      if (start == key.npos) continue;
      keys.emplace_back(key.substr(start, key.find_last_not_of(kWhitespace) + 1 - start));
    }
  }
  if (keys.empty() && set_variable != nullptr) {
    fail("{} is set but holds no key: give it one, or unset it to serve without a key",
         set_variable);
  }
  // A key that is given twice is still one tenant.
  std::ranges::sort(keys);
  keys.erase(std::ranges::unique(keys).begin(), keys.end());
  return keys;
}

/// Logs the engine's work at intervals, unless it was idle. It has a thread of its own because a
/// write to a full pipe blocks.
void log_progress(const std::stop_token& stop_token, const Engine& engine) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any stopped;
  for (EngineStats last; !stop_token.stop_requested();) {
    const Clock::time_point start = Clock::now();
    stopped.wait_for(lock, stop_token, std::chrono::seconds(10), [] { return false; });
    const std::chrono::duration<double> elapsed = Clock::now() - start;
    const EngineStats now = engine.stats();
    const auto get_rate = [&](int64_t EngineStats::* total) {
      return static_cast<double>(now.*total - last.*total) / elapsed.count();
    };
    if (now.steps != last.steps && !stop_token.stop_requested()) {
      spdlog::info(
          "prompt {:.0f} tokens/s ({:.0f} cached), output {:.1f} tokens/s; {} running, {} waiting; "
          "cache {:.1f}% in use",
          get_rate(&EngineStats::prompt_tokens), get_rate(&EngineStats::cached_tokens),
          get_rate(&EngineStats::generated_tokens), now.running, now.waiting,
          100.0 * now.used_pages / engine.layout().page_count);
    }
    last = now;
  }
}

}  // namespace

int serve(const ModelFlags& model, const ServeFlags& flags) {
  std::signal(SIGPIPE, SIG_IGN);  // The reader of the log may exit first.
  ExitWatchdog watchdog;
  const std::vector<std::string> keys = read_api_keys(flags.api_keys);
  const int tenant_count = std::max<int>(keys.size(), 1);
  const auto make_budget = [&](int64_t bytes, const char* flag) {
    return Budget(bytes, tenant_count, "bytes", flag);
  };
  const Budget response_memory = make_budget(flags.response_memory_bytes, "--max-response-memory");
  const std::chrono::seconds shutdown_timeout(flags.shutdown_seconds);

  // The port is taken first: a clash should not cost a load.
  HttpServer server({.host = flags.host,
                     .port = flags.port,
                     .idle_timeout = std::chrono::seconds(flags.idle_seconds),
                     .shutdown_timeout = shutdown_timeout,
                     .tenant_count = tenant_count,
                     .body_memory = make_budget(flags.body_memory_bytes, "--max-body-memory"),
                     .response_memory = response_memory});
  Access access(keys, flags.allowed_origins, server.is_loopback());

  if (!is_json_object(flags.template_variables)) {
    fail("--default-chat-template-kwargs must be a JSON object");
  }

  LoadedModel loaded = load_model(model);
  loaded.engine_options.max_waiting = flags.max_waiting;
  loaded.engine_options.tenant_count = tenant_count;
  Pipeline pipeline = start_pipeline(std::move(loaded));
  Api api(pipeline, flags.model_names.empty() ? std::vector{model.model} : flags.model_names,
          std::move(access),
          {.template_variables = flags.template_variables,
           .public_metrics = flags.public_metrics,
           .queue_memory = make_budget(flags.queue_memory_bytes, "--max-queue-memory"),
           .response_memory = response_memory});

  if (keys.empty() && !server.is_loopback()) {
    spdlog::warn("There is no --api-key: anyone who can reach this port can use the model");
  }
  const std::jthread progress_log(log_progress, std::cref(pipeline.engine));
  watchdog.allow_shutdown(shutdown_timeout);
  std::optional<std::string> fault;
  server.run(api, [&] {
    if (!fault) fault = pipeline.engine.fault();
    return !fault;
  });
  if (!fault) return 0;
  print_diagnostic(fmt::format("treadle: {}", *fault));
  std::_Exit(1);  // Destructors would wait for a device that may never answer.
}

}  // namespace treadle
