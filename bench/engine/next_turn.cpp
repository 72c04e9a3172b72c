// The next turn of a long conversation, with and without its history in the prefix cache.

#include <fmt/format.h>

#include "backend/devices.h"
#include "benchmarks.h"
#include "families/model.h"
#include "format/hub.h"

namespace treadle::bench {

void next_turn(const Arguments& arguments) {
  constexpr int kReply = 200;
  constexpr int kMessage = 64;
  const ModelSpec spec =
      open_random_model(resolve_model(arguments.model, {.scope = FetchScope::config})).spec;
  auto executor = make_executor(arguments.device, spec, {});
  fmt::print("{}\nhistory        prompt  cached  reused  cold ms  warm ms  sooner\n",
             executor->description());
  Engine engine(std::move(executor), {.lookup_speculation = false});

  // gpt-oss drops a reply's reasoning from the history, so the next turn shares only the prompt.
  for (const bool keeps_reply : {true, false}) {
    std::vector<double> cold_times, warm_times;
    int cached = 0;
    const int length = arguments.tokens + kReply + kMessage;
    for (int i = 0; i < arguments.repeats; ++i) {
      std::vector<TokenId> history = random_tokens(arguments.tokens, spec.vocabulary());
      const TimedReply first = run_timed(engine, {.prompt = history, .max_tokens = kReply});
      if (keeps_reply) history.insert(history.end(), first.tokens.begin(), first.tokens.end());
      const auto rest = random_tokens(length - std::ssize(history), spec.vocabulary());
      history.insert(history.end(), rest.begin(), rest.end());

      const TimedReply warm = run_timed(engine, {.prompt = history, .max_tokens = 1});
      const TimedReply cold =
          run_timed(engine, {.prompt = history, .max_tokens = 1, .cache_partition = "cold"});
      cached = warm.cached_tokens;
      warm_times.push_back(warm.first_token_seconds * 1e3);
      cold_times.push_back(cold.first_token_seconds * 1e3);
    }
    fmt::print("{:13}  {:6}  {:6}  {:5.1f}%  {:7.1f}  {:7.1f}  {:5.1f}x\n",
               keeps_reply ? "reply kept" : "reply dropped", length, cached,
               100.0 * cached / length, median(cold_times), median(warm_times),
               median(cold_times) / median(warm_times));
  }
}

}  // namespace treadle::bench
