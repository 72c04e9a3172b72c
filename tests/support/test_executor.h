#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "exec/executor.h"

namespace treadle::test {

struct TestExecutorOptions {
  int vocabulary = 1000;
  int max_model_len = 4096;
  int page_size = 16;
  int page_count = 1024;
  int max_sequences = 16;
  int snapshot_slots = 8;
  int max_step_tokens = 256;
  int max_step_outputs = 64;
  int window = 0;  ///< Of its sliding layer. With 0 it has no rings.
  bool recurrent = false;
  int state_chunk = 0;

  /// Chooses each token in place of the hash model, from all the tokens before it. A negative one
  /// fails the row.
  std::function<TokenId(std::span<const TokenId> context, int prompt_length)> script;
  /// Makes it a draft model, which differs from the others at one token in so many.
  int error_period = 0;
  /// Runs in `wait`, before the step does. It may block, or throw as a device fault would.
  std::function<void(const Step&)> before_step;
};

/// What the hash model gives after a context. Its text repeats itself often, so that lookup drafts
/// are both kept and rejected; its log-probabilities depend on every token of the context.
TokenId hash_model_token(std::span<const TokenId> context, const SamplingParams& params,
                         int vocabulary, std::span<const uint32_t> mask = {});
float hash_model_logprob(std::span<const TokenId> context, TokenId token);

/// An executor whose pages and slots hold token ids and prefix hashes, and whose model sees only
/// what it reads back from them. It runs a step as late as it can, in `wait`, and throws if a step
/// breaks any rule of the seam.
class TestExecutor final : public Executor {
 public:
  explicit TestExecutor(TestExecutorOptions options = {});

  std::string description() const override { return "test executor"; }
  const Layout& layout() const override { return layout_; }
  void submit(const Step& step) override;
  void masks_ready() override;
  StepResult wait() override;
  const float* distributions() const override { return distributions_.data(); }
  ExecutorCounters counters() const override { return {}; }

 private:
  struct Entry {
    TokenId token = -1;
    uint64_t hash = 0;  ///< Of the prefix that ends with this token.
    bool chunked = false;
  };

  /// Recurrent state, as it stood before its last row's drafts and after each of them.
  struct State {
    int position = 0;
    std::vector<uint64_t> hashes;  ///< Of the prefixes of `position` tokens and more.
    int chunked = 0;               ///< How many of the positions came in that form.
  };

  struct Page {
    std::vector<Entry> entries;
    int writer = -1;  ///< The admission that began it. No other may add to it.
  };

  struct Slot {
    std::vector<Entry> ring;
    State state;
    int admission = -1;
    SamplingParams params;
    std::vector<TokenId> history;  ///< As a sampler would count it.
    int prompt_length = 0;
    int cursor = -1;  ///< Negative until it has drawn a token.
    TokenId last_token = 0;
  };

  /// A step with its own copy of all that it points to.
  struct Queued {
    Step step;
    std::vector<std::vector<PageId>> pages;
    std::vector<Slot> admitted;
    std::vector<uint32_t> masks;

    bool awaits_masks() const { return masks.size() < step.masks.size(); }
  };

  void check_shape(const Step& step) const;
  void check_writes(const Step& step) const;
  std::vector<TokenId> read_context(const Row& row, int start) const;
  void write(const Row& row, std::span<const TokenId> context, int start);
  int chunked_end(const Slot& slot) const;
  void advance_state(const Row& row, std::span<const TokenId> context, int start);
  void run(const Step& step, const Row& row, std::span<const TokenId> tokens);
  TokenId draw(const Step& step, const Row& row, std::span<const TokenId> context, int index) const;
  void emit(const Slot& slot, std::span<const TokenId> context, TokenId token);

  TestExecutorOptions options_;
  Layout layout_;
  std::vector<Page> pages_;
  std::vector<Slot> slots_;
  int admissions_ = 0;
  std::deque<Queued> queue_;
  /// In place of each distribution, the token drawn from it.
  std::vector<float> distributions_ = std::vector<float>(1024);

  std::vector<RowResult> rows_;
  std::vector<TokenId> tokens_;
  std::vector<float> logprobs_;
  std::vector<TokenLogprob> top_;
};

}  // namespace treadle::test
