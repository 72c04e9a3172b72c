// Measures the scheduler, the cache, speculation and grammars.

#include <CLI/CLI.hpp>
#include <future>
#include <map>

#include "base/error.h"
#include "benchmarks.h"

namespace treadle::bench {

TimedReply run_timed(Engine& engine, Request request) {
  TimedReply reply;
  const auto error = std::make_shared<std::promise<std::string>>();
  const Stopwatch watch;
  engine.submit(std::move(request), [&, error](const Update& update) {
    if (reply.tokens.empty()) reply.first_token_seconds = watch.seconds();
    reply.decode_seconds = watch.seconds() - reply.first_token_seconds;
    reply.tokens.insert(reply.tokens.end(), update.tokens.begin(), update.tokens.end());
    if (!update.prompt_logprobs.empty()) reply.prompt_logprobs = update.prompt_logprobs;
    reply.cached_tokens = update.cached_tokens;
    if (update.finish) error->set_value(update.error);
  });
  if (const std::string message = error->get_future().get(); !message.empty()) fail("{}", message);
  return reply;
}

}  // namespace treadle::bench

int main(int argc, char** argv) {
  using namespace treadle;
  CLI::App app("Measures the scheduler, the cache, speculation and grammars.");
  app.require_subcommand(1);
  const std::map<std::string, Device> devices{
      {"auto", Device::automatic}, {"cpu", Device::cpu}, {"cuda", Device::cuda}};
  std::map<std::string, bench::Arguments> all_arguments;

  const auto add = [&](const char* name, const char* about, void (*run)(const bench::Arguments&),
                       int tokens, const char* tokens_are) {
    bench::Arguments& arguments = all_arguments[name] = {.tokens = tokens};
    CLI::App* command = app.add_subcommand(name, about);
    command->option_defaults()->always_capture_default();
    if (tokens > 0) {
      command->add_option("--tokens", arguments.tokens, tokens_are)->check(CLI::Range(16, 1 << 20));
    }
    command->add_option("--repeats", arguments.repeats)->check(CLI::PositiveNumber);
    if (run != bench::planning && run != bench::masks) {
      command->add_option("model", arguments.model, "A folder or a hub name")->required();
      command->add_option("--device", arguments.device)
          ->transform(CLI::CheckedTransformer(devices));
    }
    if (run == bench::speculation) command->add_option("--draft-model", arguments.draft_model);
    if (run == bench::cache_error || run == bench::masks || run == bench::overheads) {
      command->add_option(run == bench::cache_error ? "text" : "tokenizer", arguments.file)
          ->required()
          ->check(CLI::ExistingFile);
    }
    command->callback([&arguments, run] { run(arguments); });
  };
  add("planning", "The scheduler's own time, with no model", bench::planning, 1024,
      "Length of each prompt");
  add("next-turn", "First token of a conversation's next turn, cold and warm (random weights)",
      bench::next_turn, 16'000, "Length of the conversation");
  add("verify", "A step with drafts against a plain one (random weights)", bench::verify, 1024,
      "Length of the context");
  add("speculation", "Decode speed and acceptance on real text (real weights)", bench::speculation,
      256, "Most tokens in each reply");
  add("cache-error", "The error of an FP8 cache on a text (real weights)", bench::cache_error, 2048,
      "Length of the text");
  add("masks", "Time to compile a schema and to make its masks, for a tokenizer.json", bench::masks,
      0, "");
  add("overheads",
      "Decode speed with a schema, and with lookups that find nothing (random weights)",
      bench::overheads, 128, "Length of each reply");

  try {
    CLI11_PARSE(app, argc, argv);
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}
