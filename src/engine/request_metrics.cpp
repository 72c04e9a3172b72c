#include "engine/request_metrics.h"

#include <algorithm>

namespace treadle {
namespace {

// vLLM's bounds, so that histograms add up across a mixed fleet, and finer ones below them.
constexpr double kFirstTokenBounds[] = {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1,
                                        0.25,  0.5,   0.75, 1,    2.5,  5,    7.5,  10,
                                        20,    40,    80,   160,  640,  2560};
constexpr double kTokenGapBounds[] = {0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.025, 0.05,
                                      0.075, 0.1,   0.15,  0.2,   0.3,    0.4,  0.5,   0.75,
                                      1,     2.5,   5,     7.5,   10,     20,   40,    80};
constexpr double kRequestBounds[] = {0.05, 0.1, 0.3, 0.5, 0.8, 1,   1.5, 2,   2.5, 5,    10,  15,
                                     20,   30,  40,  50,  60,  120, 240, 480, 960, 1920, 7680};
constexpr double kCountBounds[] = {1,   2,    5,    10,   20,  50,  100, 200,
                                   500, 1000, 2000, 5000, 1e4, 2e4, 5e4, 1e5};

double seconds(RequestMetrics::Clock::duration time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace

void Histogram::add(double value) {
  ++counts[std::ranges::lower_bound(bounds, value) - bounds.begin()];
  sum += value;
}

RequestTotals::RequestTotals()
    : first_token(kFirstTokenBounds),
      between_tokens(kTokenGapBounds),
      per_token(kTokenGapBounds),
      queue(kRequestBounds),
      prefill(kRequestBounds),
      decode(kRequestBounds),
      inference(kRequestBounds),
      end_to_end(kRequestBounds),
      prompt_tokens(kCountBounds),
      generated_tokens(kCountBounds) {}

void RequestMetrics::record(Progress& progress, const Update& update) {
  const Clock::time_point now = Clock::now();
  const std::scoped_lock lock(mutex_);
  if (!update.tokens.empty()) {
    if (progress.generated_tokens == 0) {
      progress.first_token = now;
      progress.prefill_seconds = seconds(now - progress.arrival) - update.queue_seconds;
      totals_.first_token.add(seconds(now - progress.arrival));
      totals_.queue.add(update.queue_seconds);
      totals_.prefill.add(progress.prefill_seconds);
    } else {
      totals_.between_tokens.add(seconds(now - progress.last_token));
    }
    progress.last_token = now;
    progress.generated_tokens += update.tokens.size();
  }
  if (!update.finish) return;

  ++totals_.finished.at(static_cast<size_t>(*update.finish));
  const auto generated = static_cast<double>(progress.generated_tokens);
  const double decode = seconds(progress.last_token - progress.first_token);
  if (generated > 1) totals_.per_token.add(decode / (generated - 1));
  totals_.decode.add(decode);
  totals_.inference.add(progress.prefill_seconds + decode);
  totals_.end_to_end.add(seconds(now - progress.arrival));
  totals_.prompt_tokens.add(static_cast<double>(progress.prompt_tokens));
  totals_.generated_tokens.add(generated);
}

RequestTotals RequestMetrics::totals() const {
  const std::scoped_lock lock(mutex_);
  return totals_;
}

}  // namespace treadle
