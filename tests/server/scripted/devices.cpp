// The file that TREADLE_SCRIPT names holds the milliseconds that a step takes, and then the token
// ids of every reply, of which the last repeats. The id -1 fails the request, and -2 the device.
// Without that variable the replies are the hash model's. A byte of the cache holds one token.

#include "backend/devices.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <thread>

#include "base/error.h"
#include "support/test_executor.h"

namespace treadle {

Device resolve_device(Device /*wanted*/) { return Device::cpu; }

std::unique_ptr<Executor> make_executor(Device /*device*/, const ModelSpec& spec,
                                        const ExecutorOptions& options) {
  const auto script = std::make_shared<std::vector<TokenId>>();
  const auto read_script = [script](const Step&) {
    std::ifstream file(std::getenv("TREADLE_SCRIPT"));
    int milliseconds = 0;
    file >> milliseconds;
    script->assign(std::istream_iterator<TokenId>(file), {});
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
  };
  const auto next_token = [script](std::span<const TokenId> context, int prompt_length) {
    const TokenId token = script->at(std::min(context.size() - prompt_length, script->size() - 1));
    if (token == -2) fail("the scripted device has failed");
    return token;
  };
  const int sequences = options.max_sequences > 0 ? options.max_sequences : 16;
  test::TestExecutorOptions chosen{.vocabulary = spec.vocabulary(),
                                   .max_model_len = spec.max_positions,
                                   .page_count = options.kv_cache_bytes > 0
                                                     ? static_cast<int>(options.kv_cache_bytes / 16)
                                                     : 1 << 14,
                                   .max_sequences = sequences,
                                   .max_step_tokens = std::max(sequences, 256),
                                   .max_step_outputs = std::max(sequences, 64),
                                   .window = 24};
  if (std::getenv("TREADLE_SCRIPT")) {
    chosen.script = next_token;
    chosen.before_step = read_script;
  }
  return std::make_unique<test::TestExecutor>(chosen);
}

Layout plan_executor(Device device, const ModelSpec& spec, const ExecutorOptions& options) {
  return make_executor(device, spec, options)->layout();
}

}  // namespace treadle
