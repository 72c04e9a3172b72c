#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "treadle/layout.h"
#include "treadle/sampling_params.h"
#include "treadle/types.h"

namespace treadle {

/// Consecutive tokens of one sequence: a prefill chunk, a decode, or a decode with drafts.
///
/// Every row leaves its slot's cursor at the position that follows its last kept token. A row that
/// samples also leaves there the last token that it emitted.
///
/// Recurrent state belongs to the slot. A row that starts at position 0 starts from zero state,
/// whatever the slot held. Any other starts from `end - drafts` to `end` of the row that last ran
/// in the slot, or in the slot that it was copied from: only drafts can be taken back. So a back
/// end stores the state as it stands before the drafts, with that position and the drafts' inputs,
/// and the next row first applies as many of those as its start asks for. Doing so gives the same
/// bits as if they had never been drafts.
struct Row {
  SlotId slot{};
  int start = 0;  ///< Position of the first token.
  int count = 0;
  int write_from = 0;             ///< Earlier positions are in shared pages, and are not written.
  std::span<const PageId> pages;  ///< Covers positions [0, start + count).

  /// Take the start and the first token from the slot's cursor, so that the host need not have seen
  /// the previous step's result. `start` is then an upper bound, at most 2 * kMaxDrafts too high,
  /// `count` is 1 + `drafts`, and the first entry in `Step::tokens` is ignored.
  bool continues = false;

  /// Draw the token that follows. The last `drafts` tokens are guesses: they are kept up to the
  /// first that is rejected, and the row emits those kept and one more. Gives 1 + `drafts` outputs.
  bool samples = false;
  int drafts = 0;

  /// Report the log-probability of each token's successor; gives `count` outputs. If the row also
  /// samples, the last output is the draw. If not, `successor` is the token after the row.
  bool scores = false;
  TokenId successor = 0;

  /// Index in `Step::masks` of the first of 1 + `drafts` masks, or -1.
  int mask = -1;
  /// Store the distribution drawn from at this index of `Executor::distributions()`, or -1.
  int keep_distribution = -1;
  /// Index in `Step::draft_distributions` of the first draft's distribution, for chain sampling.
  /// With -1, a draft is kept if it equals the token drawn at its position.
  int draft_distribution = -1;

  /// So many leading tokens pass through recurrent blocks in chunked form, and the others, however
  /// many, through the recurrence. If it is not zero, it and `start` are multiples of
  /// `Layout::state_chunk`, it covers no draft, the row does not continue, and the state that it
  /// starts from holds no drafts. Chunks are therefore whole, and lie at absolute positions.
  int chunked = 0;
  /// If not zero, slot `snapshot` gets the recurrent state as it stands after so many of those
  /// tokens, which are whole chunks. Only where slots have no rings.
  int snapshot_after = 0;
  SlotId snapshot{};

  /// Outputs belong to the last tokens of the row.
  int output_count() const { return scores ? count : samples ? 1 + drafts : 0; }
};

/// Gives a slot the sampling state of a sequence that is new or resumes. Its rings and recurrent
/// state stay as they are.
struct Admission {
  SlotId slot{};
  const SamplingParams* params = nullptr;  ///< Valid, and has a seed.
  std::span<const TokenId> history;        ///< The prompt, then what has been generated so far.
  int prompt_length = 0;
};

/// Copies every ring and all the recurrent state of one slot to another, drafts' inputs included:
/// this takes or restores a snapshot.
struct RingCopy {
  SlotId from{};
  SlotId to{};
};

/// One forward pass over many sequences. `Executor::submit` copies what it needs of the spans.
struct Step {
  std::vector<RingCopy> ring_copies;  ///< Made first, in order.
  std::vector<Admission> admissions;
  std::vector<Row> rows;        ///< No slot appears twice. May be empty.
  std::vector<TokenId> tokens;  ///< Of every row, end to end.

  /// Bit sets of allowed tokens, ceil(vocabulary / 32) words each; token t is bit t % 32. They
  /// are read by `Executor::masks_ready`.
  std::span<const uint32_t> masks;
  /// The `distributions()` of a draft model's executor on the same device.
  const float* draft_distributions = nullptr;
  bool wants_logits = false;
};

struct RowResult {
  int first_output = 0;
  /// Outputs that hold a token: all the scored ones, and the kept drafts plus one.
  int count = 0;
  /// No token was eligible, or the logits held NaN. The tokens are in range but mean nothing.
  bool failed = false;
};

/// Views of the executor's memory, valid until the next `submit` or `wait`.
struct StepResult {
  std::span<const RowResult> rows;
  std::span<const TokenId> tokens;    ///< Per output.
  std::span<const float> logprobs;    ///< Per output, for slots that ask and rows that score.
  std::span<const TokenLogprob> top;  ///< [outputs, kMaxTopLogprobs], as many as each slot asks.
  std::span<const float> logits;      ///< [outputs, vocabulary], if the step wants them.
};

}  // namespace treadle
