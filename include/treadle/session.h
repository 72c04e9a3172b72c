#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "treadle/layout.h"
#include "treadle/quantization.h"
#include "treadle/sampling_params.h"
#include "treadle/types.h"

namespace treadle {

class Executor;

/// Consecutive tokens of one sequence: a prefill chunk, a decode, or a decode with drafts.
struct PackedRow {
  SlotId slot{};
  std::span<const PageId> pages;  ///< Covers positions [0, start + count).
  int start = 0;                  ///< Must be the slot's position.
  int count = 0;
  int write_from = 0;  ///< Earlier positions are in shared pages, and are not written.

  /// Draw the token that follows. The row's last `drafts` tokens are guesses: they are kept while
  /// they equal what is drawn, and the slot's position ends after the last one kept.
  bool samples = false;
  int drafts = 0;

  /// Give an output for every token, with the log-probability of the next. After the last token
  /// comes the draw if the row samples, and `successor` if not.
  bool scores = false;
  TokenId successor = 0;

  /// Recurrent layers take so many leading tokens in chunked form, which is faster for a prompt and
  /// rounds differently. Unless it is zero, it and `start` are multiples of `Layout::state_chunk`.
  int chunked = 0;
};

/// One forward pass over many sequences.
struct PackedStep {
  std::span<const PackedRow> rows;
  std::span<const TokenId> tokens;  ///< Of every row, end to end.
  bool wants_logits = false;
};

/// What follows one token of a row.
struct Prediction {
  TokenId token = 0;
  float logprob = 0;              ///< If the row scores, or its slot asks for log-probabilities.
  std::vector<TokenLogprob> top;  ///< As many as the slot asks for.
  std::vector<float> logits;      ///< [vocabulary], if the step wants them.
};

struct RowOutput {
  /// One for each token scored; else the kept drafts and one more; none if the row does neither.
  std::vector<Prediction> predictions;
  /// No token was eligible, or the logits held NaN. The tokens are in range but mean nothing.
  bool failed = false;
};

/// A model and its KV cache, for callers who bring their own scheduler and so decide which sequence
/// gets which slot and pages. Calls are synchronous, and come from one thread at a time. One that
/// throws InvalidArgument has changed nothing.
class Session {
 public:
  /// Loads a Hugging Face checkpoint's folder, or a GGUF file.
  explicit Session(const std::filesystem::path& path, Device device = Device::automatic,
                   const ExecutorOptions& options = {}, Quantization quantization = {});
  /// Runs on a back end that the caller has made.
  explicit Session(std::unique_ptr<Executor> executor, std::vector<TokenId> end_tokens = {});
  Session(Session&&) noexcept;
  Session& operator=(Session&&) noexcept;
  ~Session();

  const Layout& layout() const;
  /// The hardware in use.
  std::string description() const;
  /// The tokens that end a reply, by the checkpoint's config files.
  std::span<const TokenId> end_tokens() const;

  /// Gives a slot to a sequence, at position 0. The penalties and `min_tokens` count `prompt`, and
  /// `generated` if the sequence resumes.
  void begin(SlotId slot, SamplingParams params, std::span<const TokenId> prompt,
             std::span<const TokenId> generated = {});

  /// Runs the rows, advances their slots' positions, and gives one output for each.
  std::vector<RowOutput> step(const PackedStep& step);

  int position(SlotId slot) const;
  /// For a prefix hit or a rollback. If layers slide, the position must be 0 or one at which the
  /// slot's rings can resume: up to `Layout::ring_rewind` behind the furthest that they have seen.
  /// Recurrent state resumes only where it stands, or among its last row's drafts.
  void set_position(SlotId slot, int position);
  /// Takes or restores a snapshot of the sliding and recurrent layers. Positions do not change.
  void copy_rings(SlotId from, SlotId to);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace treadle
