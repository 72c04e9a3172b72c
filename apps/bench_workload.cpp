#include "bench_workload.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "base/error.h"

namespace treadle {
namespace {

using Clock = std::chrono::steady_clock;

/// Tokens at each end of a sequence that lie outside the decode window: steps are planned this far
/// ahead of their results, so they may hold a prefill or lack a sequence.
constexpr int kMargin = Executor::kStepsInFlight;
/// The fewest tokens per sequence that make a window worth reporting.
constexpr int kShortestWindow = 24;

double seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

/// Names the generations that have something to read.
class Mailbox {
 public:
  void put(size_t generation) {
    const std::scoped_lock lock(mutex_);
    ready_.push_back(generation);
    filled_.notify_one();
  }

  std::vector<size_t> take() {
    std::unique_lock lock(mutex_);
    filled_.wait(lock, [&] { return !ready_.empty(); });
    return std::exchange(ready_, {});
  }

 private:
  std::mutex mutex_;
  std::condition_variable filled_;
  std::vector<size_t> ready_;
};

struct Mark {
  Clock::time_point time;
  int tokens = 0;
};

struct Sequence {
  Clock::time_point submitted;
  Clock::time_point first_token;
  int tokens = 0;
  /// Its first and last arrivals inside the window. A rate between a sequence's own arrivals does
  /// not depend on where in a step the window's edges fall.
  std::optional<Mark> entered;
  Mark left;
  bool measured = false;  ///< It has its output, and two arrivals inside the window.
};

/// One pass over a workload. The decode window is taken from the first `concurrency` requests.
class Trial {
 public:
  /// An open-ended trial lets sequences that are ahead run on until the last has its output, so its
  /// window is that long however much the prefills were spread out. It gives only decode rates.
  Trial(Pipeline& pipeline, const Workload& workload, std::mt19937& random, bool open_ended)
      : pipeline_(pipeline),
        workload_(workload),
        random_(random),
        open_ended_(open_ended),
        unsettled_(workload.concurrency),
        short_of_output_(workload.concurrency) {
    submit(workload.concurrency);
    while (open_ended ? !closed_ : finished_ < workload.prompts) {
      for (const size_t generation : mailbox_.take()) read(generation);
    }
    ended_ = Clock::now();
  }

  Rates rates() const {
    const Clock::time_point began = sequences_.front().submitted;
    const auto prefilled = std::ranges::max(first_wave(), {}, &Sequence::first_token).first_token;
    std::vector<double> waits;
    waits.reserve(sequences_.size());
    for (const Sequence& sequence : sequences_) {
      waits.push_back(seconds(sequence.first_token - sequence.submitted));
    }
    return {
        .prefill_tok_s =
            1.0 * workload_.concurrency * workload_.input_len / seconds(prefilled - began),
        .output_tok_s = 1.0 * workload_.prompts * workload_.output_len / seconds(ended_ - began),
        .ttft_ms = 1e3 * median(std::move(waits))};
  }

  /// Absent if some sequence has fewer than `least_tokens` in the window.
  std::optional<DecodeRates> decode_rates(int least_tokens) const {
    if (!opened_) return std::nullopt;
    DecodeRates rates;
    for (const Sequence& sequence : first_wave()) {
      const int tokens = sequence.entered ? sequence.left.tokens - sequence.entered->tokens : 0;
      if (tokens < least_tokens) return std::nullopt;
      rates.tok_s += tokens / seconds(sequence.left.time - sequence.entered->time);
    }
    if (closed_->preemptions != opened_->preemptions) return std::nullopt;
    const ExecutorCounters &before = opened_->executor, &after = closed_->executor;
    const auto ratio = [](int64_t total, int64_t count) {
      return static_cast<double>(total) / static_cast<double>(std::max<int64_t>(count, 1));
    };
    rates.gb_s = 1e-9 * rates.tok_s *
                 ratio(after.bytes_read - before.bytes_read,
                       closed_->generated_tokens - opened_->generated_tokens);
    rates.distinct_experts = ratio(after.distinct_experts - before.distinct_experts,
                                   after.expert_blocks - before.expert_blocks);
    return rates;
  }

 private:
  std::span<const Sequence> first_wave() const {
    return std::span(sequences_).first(workload_.concurrency);
  }

  void submit(int count) {
    TextRequest request{.sampling = workload_.sampling,
                        .ignore_eos = true,
                        // However short the prompts, no earlier request can give a prefix hit.
                        .cache_partition = std::to_string(random_())};
    if (!open_ended_) request.max_tokens = workload_.output_len;
    const int vocabulary =
        std::min(pipeline_.text.tokenizer().size(), pipeline_.engine.layout().vocabulary);
    for (int i = 0; i < count; ++i) {
      request.prompts.push_back(random_tokens(workload_.input_len, vocabulary, random_));
    }
    first_sequences_.push_back(sequences_.size());
    sequences_.resize(sequences_.size() + count, {.submitted = Clock::now()});
    generations_.emplace_back(
        pipeline_, request,
        GenerationContext{[this, index = generations_.size()] { mailbox_.put(index); }});
  }

  void read(size_t generation) {
    const std::vector<Reply> replies = generations_[generation].poll();
    const Clock::time_point now = Clock::now();
    for (const Reply& reply : replies) {
      if (reply.update.finish == FinishReason::error) fail("{}", reply.update.error);
      Sequence& sequence = sequences_[first_sequences_[generation] + reply.choice];
      const int before = sequence.tokens;
      if (before == 0) sequence.first_token = now;
      sequence.tokens += static_cast<int>(reply.update.tokens.size());
      if (generation == 0 && !closed_) move_window(sequence, before, now, reply);
      if (!reply.update.finish) continue;
      ++finished_;
      if (!open_ended_ && std::cmp_less(sequences_.size(), workload_.prompts)) submit(1);
    }
  }

  void move_window(Sequence& sequence, int before, Clock::time_point now, const Reply& reply) {
    const auto reached = [&](int tokens) { return before < tokens && sequence.tokens >= tokens; };
    if (opened_) {
      sequence.left = {now, sequence.tokens};
      if (!sequence.entered) sequence.entered = sequence.left;
    } else if (reached(kMargin) && --unsettled_ == 0) {
      opened_ = pipeline_.engine.stats();
    }
    if (sequence.entered && sequence.tokens > sequence.entered->tokens &&
        sequence.tokens >= workload_.output_len + 2 * kMargin &&
        !std::exchange(sequence.measured, true)) {
      --short_of_output_;
    }
    const bool closes =
        open_ended_ ? short_of_output_ == 0 : reached(workload_.output_len - kMargin);
    if (closes || reply.update.finish) closed_ = pipeline_.engine.stats();
  }

  Pipeline& pipeline_;
  const Workload& workload_;
  std::mt19937& random_;
  bool open_ended_;

  Mailbox mailbox_;
  std::deque<Generation> generations_;
  std::vector<size_t> first_sequences_;  ///< Per generation.
  std::vector<Sequence> sequences_;
  int finished_ = 0;
  Clock::time_point ended_;

  int unsettled_;
  int short_of_output_;
  std::optional<EngineStats> opened_, closed_;
};

}  // namespace

Rates measure(Pipeline& pipeline, const Workload& workload, std::mt19937& random) {
  const Trial trial(pipeline, workload, random, /*open_ended=*/false);
  Rates rates = trial.rates();
  if (workload.output_len == 1) return rates;

  rates.decode = trial.decode_rates(std::clamp(workload.output_len / 2, 1, kShortestWindow));
  if (!rates.decode) {
    rates.decode = Trial(pipeline, workload, random, /*open_ended=*/true).decode_rates(1);
  }
  if (!rates.decode) {
    fail("{} sequences never decode together: the cache or --max-model-len is too small",
         workload.concurrency);
  }
  return rates;
}

std::vector<TokenId> random_tokens(int count, int vocabulary, std::mt19937& random) {
  std::uniform_int_distribution<TokenId> draw(0, vocabulary - 1);
  std::vector<TokenId> tokens(count);
  std::ranges::generate(tokens, [&] { return draw(random); });
  return tokens;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace treadle
