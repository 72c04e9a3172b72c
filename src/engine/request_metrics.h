#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "schedule/request.h"

namespace treadle {

struct Histogram {
  explicit Histogram(std::span<const double> bounds) : bounds(bounds), counts(bounds.size() + 1) {}
  void add(double value);

  std::span<const double> bounds;  ///< Inclusive, and rising.
  std::vector<int64_t> counts;     ///< Per bound, and then of the values past the last.
  double sum = 0;
};

/// What every choice of every request has come to. Times are in seconds.
struct RequestTotals {
  RequestTotals();

  std::array<int64_t, 4> finished{};  ///< By FinishReason.
  Histogram first_token;
  Histogram between_tokens;
  Histogram per_token;
  Histogram queue;
  Histogram prefill;
  Histogram decode;
  Histogram inference;
  Histogram end_to_end;
  Histogram prompt_tokens;
  Histogram generated_tokens;
};

/// Times replies as their readers see them. Safe to use from many threads.
class RequestMetrics {
 public:
  using Clock = std::chrono::steady_clock;

  /// One choice so far.
  struct Progress {
    Clock::time_point arrival;
    size_t prompt_tokens = 0;
    size_t generated_tokens = 0;
    double prefill_seconds = 0;
    Clock::time_point first_token;
    Clock::time_point last_token;
  };

  void record(Progress& progress, const Update& update);
  RequestTotals totals() const;

 private:
  mutable std::mutex mutex_;
  RequestTotals totals_;
};

}  // namespace treadle
