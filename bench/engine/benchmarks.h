#pragma once

#include <algorithm>
#include <chrono>
#include <random>
#include <string>
#include <vector>

#include "engine/engine.h"

namespace treadle::bench {

struct Arguments {
  std::string model;
  std::string draft_model;
  std::string file;  ///< A text or a tokenizer.
  Device device = Device::automatic;
  int tokens = 0;  ///< Each benchmark says what it counts.
  int repeats = 3;
};

void planning(const Arguments& arguments);
void next_turn(const Arguments& arguments);
void verify(const Arguments& arguments);
void speculation(const Arguments& arguments);
void cache_error(const Arguments& arguments);
void masks(const Arguments& arguments);
void overheads(const Arguments& arguments);

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

inline double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values[static_cast<size_t>(share * static_cast<double>(values.size()))];
}

inline double median(std::vector<double> values) { return quantile(std::move(values), 0.5); }

/// Different on every call, and the same on every run.
inline std::vector<TokenId> random_tokens(int count, int vocabulary) {
  static std::mt19937 random;  // NOLINT(bugprone-random-generator-seed)
  std::vector<TokenId> tokens(count);
  for (TokenId& token : tokens) token = static_cast<TokenId>(random() % vocabulary);
  return tokens;
}

struct TimedReply {
  std::vector<TokenId> tokens;
  std::vector<Logprobs> prompt_logprobs;
  int cached_tokens = 0;
  double first_token_seconds = 0;
  double decode_seconds = 0;  ///< From the first token to the last.
};

/// Runs one request to its end. Throws if it fails.
TimedReply run_timed(Engine& engine, Request request);

}  // namespace treadle::bench
