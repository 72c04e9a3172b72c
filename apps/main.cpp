#include <fcntl.h>
#include <fmt/format.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <limits>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/terminal.h"
#include "commands.h"

namespace treadle {
namespace {

constexpr int kLargest = std::numeric_limits<int>::max();

CLI::Validator at_least(int least) { return CLI::Range(least, kLargest).description(""); }

/// vLLM's sizes, such as 32K or 1.5G: a small letter is a power of 1,000 and a capital one of
/// 1,024. Letters before "B" and "iB" mean what they usually do.
std::string expand_size(const std::string& text) {
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  const std::string_view unit = end;
  if (unit.empty()) return text;
  const size_t power = std::string_view("kmgt").find(static_cast<char>(std::tolower(unit[0]))) + 1;
  const std::string_view rest = unit.substr(1);
  if (power == 0 || !(rest.empty() || rest == "B" || rest == "iB")) return text;
  const bool binary = rest == "iB" || (rest.empty() && std::isupper(unit[0]));
  return fmt::format("{:.0f}", number * std::pow(binary ? 1024 : 1000, power));
}

/// An option that takes one of a few words.
template <class T>
CLI::Option* add_choice(CLI::App& command, const std::string& name, T& target,
                        const std::map<std::string, T>& choices, const std::string& help) {
  const auto choose = [&target, choices](const std::string& word) { target = choices.at(word); };
  return command.add_option_function<std::string>(name, choose, help)
      ->check(CLI::IsMember(choices))
      ->type_name("");
}

CLI::App& add_command(CLI::App& app, const std::string& name, const std::string& help,
                      ModelFlags& flags) {
  CLI::App& command = *app.add_subcommand(name, help);
  command
      .add_option("MODEL", flags.model,
                  "A checkpoint folder, a GGUF file, or a name on the Hugging Face hub")
      ->required();
  return command;
}

void add_model_flags(CLI::App& command, ModelFlags& flags) {
  ExecutorOptions& executor = flags.executor;
  command.option_defaults()->group("Model and engine");
  command.add_option("--revision", flags.revision, "A branch, tag or commit on the hub");
  command
      .add_option("--chat-template", flags.chat_template, "A Jinja file, in place of the model's")
      ->type_name("FILE");
  add_choice(command, "--device", flags.device,
             {{"auto", Device::automatic},
              {"cpu", Device::cpu},
              {"cuda", Device::cuda},
              {"mlx", Device::mlx}},
             "Where to run; by default on an NVIDIA GPU if there is one");
  add_choice(command, "--quantization", flags.quantization,
             {{"int8", Quantization::int8}, {"int4", Quantization::int4}},
             "Round the weights that are stored as floats to integers, as they load");
  command.add_option("--threads", executor.threads, "CPU threads; by default one per processor")
      ->check(CLI::Range(1, 1024).description(""));
  command.add_flag("--precise-activations", executor.precise_activations,
                   "On the CPU, multiply by inputs finer than 8-bit integers or BF16");
  command.add_option("--max-model-len", executor.max_model_len, "Most tokens in prompt and reply")
      ->transform(expand_size)
      ->check(at_least(2));
  command.add_option("--max-num-seqs", executor.max_sequences, "Most sequences running at once")
      ->check(at_least(1));
  command.add_option("--max-num-batched-tokens", executor.max_step_tokens, "Most tokens in a step")
      ->transform(expand_size)
      ->check(at_least(1));
  command
      .add_option("--gpu-memory-utilization", executor.gpu_memory_utilization,
                  "The share of the GPU's memory to use")
      ->check(CLI::Range(0.01, 1.0).description(""))
      ->capture_default_str();
  command
      .add_option("--kv-cache-memory-bytes", executor.kv_cache_bytes,
                  "The cache's size, such as 500MB or 8GiB; by default from free memory")
      ->transform(expand_size)
      ->check(CLI::Range(int64_t{0}, int64_t{1} << 50).description(""))
      ->type_name("SIZE");
  add_choice(command, "--kv-cache-dtype", executor.kv_type,
             {{"auto", KvType::bf16},
              {"bfloat16", KvType::bf16},
              {"fp8", KvType::fp8},
              {"fp8_e4m3", KvType::fp8}},
             "How keys and values are stored; auto is bfloat16");
  command.add_flag("--enable-prefix-caching,!--no-enable-prefix-caching", flags.prefix_caching,
                   "Reuse the cached start of a prompt; on by default");
  add_choice(command, "--speculative", flags.lookup_speculation, {{"ngram", true}, {"off", false}},
             "Draft tokens from the prompt and the reply so far, which never changes the text");
  command.add_option("--draft-model", flags.draft_model,
                     "Draft tokens with this smaller model, which has the same tokenizer");
}

void add_random_weights(CLI::App& command, ModelFlags& flags) {
  command.add_flag("--random-weights", flags.random_weights,
                   "Use random weights, for timing; MODEL then needs only a config.json");
}

void add_sampling_flags(CLI::App& command, SamplingFlags& flags) {
  command.option_defaults()->group("Sampling");
  command.add_option("--temperature", flags.temperature, "0 is greedy");
  command.add_option("--top-p", flags.top_p, "Keep the likeliest tokens, up to this probability");
  command.add_option("--top-k", flags.top_k, "Keep this many of the likeliest tokens");
  command.add_option("--min-p", flags.min_p, "Drop tokens under this share of the likeliest's");
}

void add_reply_flags(CLI::App& command, ReplyFlags& flags) {
  command.add_option("--system", flags.system, "The system message");
  command.add_option("--reasoning-effort", flags.reasoning_effort,
                     "For models that reason: none, low, medium or high");
  command.add_option("--max-tokens", flags.max_tokens, "Most tokens in a reply")
      ->check(at_least(1));
  command.add_option("--stop", flags.stop, "End the reply before this text; may be repeated")
      ->allow_extra_args(false);
  add_sampling_flags(command, flags.sampling);
  command
      .add_option("--seed", flags.sampling.seed,
                  "The same seed gives the same reply; -1 is unseeded")
      // CLI11 converts an empty value to an empty optional.
      ->transform([](const std::string& seed) { return seed == "-1" ? std::string() : seed; });
}

void add_serve_flags(CLI::App& command, ServeFlags& flags) {
  command.add_option("--host", flags.host, "The address to listen on")->capture_default_str();
  command.add_option("--port", flags.port, "0 picks a free one")->capture_default_str();
  command.add_option("--served-model-name", flags.model_names,
                     "The model's names in the API; by default MODEL");
  command
      .add_option("--api-key", flags.api_keys,
                  "Require one of these keys, or of those in TREADLE_API_KEY")
      ->type_name("KEY");
  command
      .add_option("--allowed-origins", flags.allowed_origins,
                  "Let web pages from these origins use the server; * is any")
      // vLLM takes a JSON array, which CLI11 splits but leaves quoted.
      ->transform([](std::string origin) {
        std::erase(origin, '"');
        return origin;
      });
  command
      .add_option("--default-chat-template-kwargs", flags.template_variables,
                  "Template variables for requests that do not set them")
      ->type_name("JSON");
  command.add_option("--max-queued-requests", flags.max_waiting, "Beyond this many, answer 429")
      ->check(at_least(1))
      ->capture_default_str();
  const auto add_budget = [&](const char* name, int64_t& bytes, const char* help) {
    command.add_option(name, bytes, help)
        ->transform(expand_size)
        ->check(CLI::Range(int64_t{1} << 20, int64_t{1} << 50).description(""))
        ->type_name("SIZE")
        ->default_str(fmt::format("{}MiB", bytes >> 20));
  };
  add_budget("--max-body-memory", flags.body_memory_bytes, "For all request bodies together");
  add_budget("--max-queue-memory", flags.queue_memory_bytes,
             "For all waiting and running requests together");
  add_budget("--max-response-memory", flags.response_memory_bytes,
             "For all unsent responses together");
  command.add_flag("--allow-public-metrics", flags.public_metrics,
                   "Serve /metrics without an API key");
  command.add_option("--idle-timeout", flags.idle_seconds, "Seconds that a client may stall")
      ->check(at_least(1))
      ->capture_default_str();
  command
      .add_option("--shutdown-timeout", flags.shutdown_seconds,
                  "Seconds that replies get to finish after SIGTERM")
      ->check(at_least(0))
      ->capture_default_str();
}

/// vLLM's flags for what needs no flag here, so that its command lines run as they are.
void add_needless_flags(CLI::App& command) {
  command.option_defaults()->group("Accepted for vLLM's sake, and without effect");
  command.add_flag("--enable-auto-tool-choice,--enable-chunked-prefill,--async-scheduling");
  command.add_flag("--enable-prompt-tokens-details,--trust-remote-code,--no-enable-log-requests");
  command.add_flag("--enforce-eager");
  command.add_option("--tensor-parallel-size")->check(CLI::IsMember({1}));
  command.add_option("--tool-call-parser");
  command.add_option("--reasoning-parser");
  command.add_option("--dtype")->check(CLI::IsMember({"auto", "bfloat16"}));
}

void add_bench_flags(CLI::App& command, BenchFlags& flags) {
  const auto add_list = [&](const char* name, std::vector<int>& values, const char* help) {
    command.add_option(name, values, help)
        ->delimiter(',')
        ->allow_extra_args(false)
        ->check(at_least(1))
        ->type_name("N[,N...]");
  };
  add_list("--input-len", flags.input_len, "Tokens in each prompt; by default 1024");
  add_list("--output-len", flags.output_len, "Tokens in each reply; by default 128");
  add_list("--concurrency", flags.concurrency, "Requests in flight; by default 1");
  add_list("--num-prompts", flags.num_prompts, "Requests in a run; by default the concurrency");
  command.add_option("--runs", flags.runs, "Timed runs, after one to warm up")
      ->check(CLI::Range(0, 1000).description(""))
      ->capture_default_str();
  command.add_flag("--json", flags.json, "Print one JSON object per line");
  command.add_flag("--profile", flags.profile, "First print the time and bytes of each kernel");
  command
      .add_option("--peak-bandwidth", flags.peak_gb_s,
                  "GB/s that the profile's memory floor assumes; by default 3150 on CUDA")
      ->check(CLI::Range(0.1, 1e6).description(""));
  command.footer("Lists are zipped into workloads, all run on one load; a single value repeats.");
  add_sampling_flags(command, flags.sampling);
}

/// Parses the command line. An unknown argument takes precedence over `--help`, `--version` and
/// other errors, which it may have caused: CLI11 splits llama.cpp's `-hf` into `-h` and `-f`.
void parse_arguments(CLI::App& app, int argc, char** argv) {
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError&) {
    const std::span arguments(argv + 1, argv + argc);
    std::vector<std::string> unknown = app.remaining(/*recurse=*/true);
    std::erase(unknown, "--");
    const auto split_flag = std::ranges::find_if(arguments, [](std::string_view argument) {
      return argument.starts_with("-h") && argument != "-h";
    });
    const auto has_help_flag = [](const CLI::App* command) { return command->count("-h") > 0; };
    if (split_flag != arguments.end() &&
        (has_help_flag(&app) || std::ranges::any_of(app.get_subcommands(), has_help_flag))) {
      unknown = {*split_flag};
    }
    if (unknown.empty()) throw;
    const std::string& name = unknown.front();
    const bool is_model_flag =
        name == "-hf" || name == "--hf-repo" || name == "-m" || name == "--model";
    fail("unknown argument {:?}{}", name, is_model_flag ? "; MODEL is a positional argument" : "");
  }
}

/// Reopens each closed standard stream as read-only /dev/null. Otherwise the next file or socket
/// would reuse its descriptor and receive the stream's output.
void reserve_standard_descriptors() {
  for (const int descriptor : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(descriptor, F_GETFD) < 0) ::open("/dev/null", O_RDONLY);
  }
}

int run(int argc, char** argv) {
  CLI::App app("Treadle runs large language models on the CPU and on NVIDIA GPUs.", "treadle");
  app.set_version_flag("--version", "treadle " TREADLE_VERSION);
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(36);

  ModelFlags model;
  ReplyFlags reply;
  CLI::App& chat_command = add_command(app, "chat", "Talk with a model", model);
  add_reply_flags(chat_command, reply);
  add_model_flags(chat_command, model);

  GenerateFlags generate_flags;
  CLI::App& generate_command = add_command(app, "generate", "Print one reply", model);
  generate_command
      .add_option("PROMPT", generate_flags.prompt, "The prompt; - reads standard input")
      ->required();
  CLI::Option& raw = *generate_command.add_flag(
      "--raw", generate_flags.raw, "Continue the prompt as plain text, without the chat template");
  add_reply_flags(generate_command, reply);
  raw.excludes("--system")->excludes("--reasoning-effort");
  add_model_flags(generate_command, model);

  ServeFlags serve_flags;
  CLI::App& serve_command =
      add_command(app, "serve", "Serve the OpenAI and Anthropic APIs over HTTP", model);
  add_serve_flags(serve_command, serve_flags);
  add_model_flags(serve_command, model);
  add_random_weights(serve_command, model);
  add_needless_flags(serve_command);

  BatchFlags batch_flags;
  CLI::App& batch_command = add_command(app, "batch", "Answer a file of requests", model);
  batch_command.add_option("IN", batch_flags.input, "Requests in OpenAI's batch format")
      ->required();
  batch_command.add_option("OUT", batch_flags.output, "Results; an unfinished file is resumed")
      ->required();
  batch_command.add_option("--served-model-name", batch_flags.model_names,
                           "The model's names in the requests; by default MODEL");
  add_model_flags(batch_command, model);
  add_random_weights(batch_command, model);

  BenchFlags bench_flags;
  CLI::App& bench_command = add_command(app, "bench", "Measure the engine's speed", model);
  add_bench_flags(bench_command, bench_flags);
  add_model_flags(bench_command, model);
  add_random_weights(bench_command, model);
  bench_command.preparse_callback([&](size_t) { model.lookup_speculation = false; });

  CLI::App& inspect_command =
      add_command(app, "inspect", "Say whether a model runs here, without its weights", model);
  add_model_flags(inspect_command, model);

  PerplexityFlags perplexity_flags;
  CLI::App& perplexity_command =
      add_command(app, "perplexity", "Measure how well a model predicts a text", model);
  perplexity_command
      .add_option("FILE", perplexity_flags.file, "UTF-8 text; - reads standard input")
      ->required();
  perplexity_command
      .add_option("--window", perplexity_flags.window, "Tokens read at a time; by default 2048")
      ->check(at_least(2));
  add_model_flags(perplexity_command, model);

  try {
    parse_arguments(app, argc, argv);
    // Ranges are checked now, so that a slip costs no load.
    validate(reply.sampling.applied_to({}), kLargest);
    validate(bench_flags.sampling.applied_to({}), kLargest);
  } catch (const CLI::Success& success) {
    return app.exit(success);
  } catch (const std::runtime_error& error) {
    print_diagnostic(fmt::format("treadle: {} (see --help)", error.what()));
    return 2;
  }

  if (chat_command) return chat(model, reply);
  if (generate_command) return generate(model, reply, generate_flags);
  if (serve_command) return serve(model, serve_flags);
  if (batch_command) return batch(model, batch_flags);
  if (inspect_command) return inspect(model);
  if (perplexity_command) return perplexity(model, perplexity_flags);
  if (bench_command) return bench(model, bench_flags);
  std::fputs(app.help().c_str(), stderr);
  return 2;
}

}  // namespace
}  // namespace treadle

int main(int argc, char** argv) {
  try {
    treadle::reserve_standard_descriptors();
    // Standard output is for results alone.
    spdlog::set_default_logger(spdlog::stderr_color_mt("treadle"));
    treadle::set_log_format();
    return treadle::run(argc, argv);
  } catch (const std::exception& error) {
    treadle::print_diagnostic(fmt::format("treadle: {}", error.what()));
    return 1;
  }
}
