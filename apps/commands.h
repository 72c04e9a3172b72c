#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "local/load.h"

namespace treadle {

/// Each overrides a default only if it is given.
struct SamplingFlags {
  std::optional<float> temperature;
  std::optional<float> top_p;
  std::optional<int> top_k;
  std::optional<float> min_p;
  std::optional<uint64_t> seed;

  SamplingParams applied_to(SamplingParams params) const {
    params.temperature = temperature.value_or(params.temperature);
    params.top_p = top_p.value_or(params.top_p);
    params.top_k = top_k.value_or(params.top_k);
    params.min_p = min_p.value_or(params.min_p);
    if (seed) params.seed = seed;
    return params;
  }
};

/// What `chat` and `generate` share.
struct ReplyFlags {
  SamplingFlags sampling;
  std::optional<int> max_tokens;
  std::vector<std::string> stop;
  std::optional<std::string> system;
  std::optional<std::string> reasoning_effort;
};

struct GenerateFlags {
  std::string prompt;
  bool raw = false;
};

struct ServeFlags {
  std::string host = "127.0.0.1";
  uint16_t port = 8000;
  std::vector<std::string> model_names;
  std::vector<std::string> api_keys;
  std::vector<std::string> allowed_origins;
  std::string template_variables = "{}";
  int max_waiting = EngineOptions{}.max_waiting;
  int64_t body_memory_bytes = int64_t{128} << 20;
  int64_t queue_memory_bytes = int64_t{512} << 20;
  int64_t response_memory_bytes = int64_t{512} << 20;
  bool public_metrics = false;
  int idle_seconds = 60;
  int shutdown_seconds = 30;
};

struct BatchFlags {
  std::string input;
  std::string output;
  std::vector<std::string> model_names;
};

struct BenchFlags {
  /// Zipped into workloads; a single value repeats.
  std::vector<int> input_len = {1024};
  std::vector<int> output_len = {128};
  std::vector<int> concurrency = {1};
  std::vector<int> num_prompts;  ///< Default: the concurrency.
  int runs = 3;
  SamplingFlags sampling;
  bool json = false;
  bool profile = false;
  std::optional<double> peak_gb_s;
};

struct PerplexityFlags {
  std::string file;
  std::optional<int> window;
};

// Each command returns the program's exit status, or throws.
int chat(ModelFlags model, const ReplyFlags& flags);
int generate(ModelFlags model, const ReplyFlags& reply, const GenerateFlags& flags);
int serve(const ModelFlags& model, const ServeFlags& flags);
int batch(const ModelFlags& model, const BatchFlags& flags);
int inspect(const ModelFlags& flags);
int perplexity(ModelFlags model, const PerplexityFlags& flags);
int bench(ModelFlags model, const BenchFlags& flags);

}  // namespace treadle
