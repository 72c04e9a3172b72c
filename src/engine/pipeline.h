#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "engine/engine.h"
#include "engine/reply.h"
#include "engine/request_metrics.h"
#include "engine/text_model.h"
#include "engine/update_queue.h"
#include "text/grammar.h"

namespace treadle {

/// What every front end generates text through.
struct Pipeline {
  TextModel text;
  SamplingParams default_sampling;  ///< The checkpoint's. Begin a request's from these.
  Engine engine;
  GrammarCompiler grammars{text.tokenizer(), text.reply_format(), text.end_tokens()};
  RequestMetrics metrics;
  /// The tokens that the checkpoint suppresses, whatever sampling parameters a request has.
  std::vector<std::pair<TokenId, float>> model_logit_bias =
      std::exchange(default_sampling.logit_bias, {});
};

/// One or more prompts, each continued `n` times. Choice `p * n + i` is prompt p's i-th.
struct TextRequest {
  std::vector<std::vector<TokenId>> prompts;
  int n = 1;
  SamplingParams sampling;        ///< The model's end tokens join its stop tokens,
  bool ignore_eos = false;        ///< unless this is set.
  std::optional<int> max_tokens;  ///< Absent: until the context is full.
  bool prompt_logprobs = false;   ///< They come with the first choice of each prompt.
  std::string cache_partition;
  ReplySettings reply;
  Constraint constraint;
  int tenant = 0;
  RequestMetrics::Clock::time_point arrival = RequestMetrics::Clock::now();
};

/// How the caller of a Generation reads it.
struct GenerationContext {
  /// Runs on the engine's thread when `poll` comes to have something new, at most once between
  /// polls, and never after the destructor returns.
  std::function<void()> wake;
  std::stop_token stop_token;  ///< Cancels the compilation of a constraint.
  OutputBudget output_budget;
  Budget grammar_memory;  ///< For the compiled constraint and its parser states.
};

/// A request in flight. The engine's thread only queues tokens here; they become text on the thread
/// that calls `poll`. One thread at a time may use it, and the pipeline must outlive it.
class Generation {
 public:
  /// Throws as `Engine::submit` does, and may take a second to compile a constraint.
  Generation(Pipeline& pipeline, const TextRequest& request, GenerationContext context = {});
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  /// Cancels what has not finished.
  ~Generation();

  /// What has been generated since the last call: at most one delta per choice. If there is
  /// nothing yet, waits up to `timeout` for something.
  std::vector<Reply> poll(std::chrono::milliseconds timeout = {});
  /// Whether `poll` has given every choice's last delta.
  bool done() const { return unfinished_ == 0; }
  int64_t get_output_bytes() const { return updates_->get_output_bytes(); }

 private:
  struct Choice {
    RequestId id{};
    std::unique_ptr<ReplyDecoder> decoder;  ///< From its first update until it finishes.
    bool finished = false;
    RequestMetrics::Progress progress;
  };

  Pipeline& pipeline_;
  const ReplySettings settings_;
  const StopStrings stops_{settings_.stop};
  std::shared_ptr<const RequestGroup> request_;
  std::shared_ptr<UpdateQueue> updates_;
  std::vector<Choice> choices_;
  size_t unfinished_ = 0;
};

}  // namespace treadle
