#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <random>
#include <span>
#include <vector>

#include "exec/executor.h"

namespace treadle::conformance {

using Tokens = std::vector<TokenId>;
using Logits = std::map<int, std::vector<float>>;  ///< By position.

Tokens random_tokens(int count, int vocabulary, unsigned seed);

/// The length of the difference, relative to the spread of the expected logits. NaN counts as huge.
double relative_error(std::span<const float> found, std::span<const float> expected);

/// Whether `found` has some positions, and at each the very bits that `expected` has.
testing::AssertionResult same_bits(const Logits& found, const Logits& expected);

struct Sequence {
  Tokens tokens;
  SlotId slot{};
  std::vector<PageId> pages;
  int position = 0;
  int write_from = 0;
  int chunked_end = 0;  ///< The positions before it take the chunked form.
  SamplingParams params{.temperature = 0, .seed = 1};
  bool admitted = false;
  Logits logits;

  int left() const { return static_cast<int>(tokens.size()) - position; }
};

struct Chunk {
  enum class Outputs { none, last, all };

  Sequence* sequence = nullptr;
  int count = 0;
  Outputs outputs = Outputs::all;  ///< Only the last, if the step has no room for all.
};

/// A scheduler that does as it is told. Pages and slots hold whatever their last user left.
class Driver {
 public:
  enum class Pages { scattered, contiguous };

  explicit Driver(Executor& executor, Pages pages = Pages::scattered);

  /// A sequence with a slot, and with pages for `spare` positions more than its tokens.
  Sequence& open(Tokens tokens, int spare = 0);
  /// Its slot and pages are the next to be used.
  void close(const Sequence& sequence);

  /// Adds a row for the sequence's next `count` tokens, and its admission if that is due.
  Row& add_row(Step& step, Sequence& sequence, int count);

  /// Runs one step, and records the logits in the sequences.
  void step(const std::vector<Chunk>& chunks, std::vector<RingCopy> ring_copies = {});
  /// Runs the next `count` tokens, in as few steps as give all their logits.
  void advance(Sequence& sequence, int count);
  Logits run_alone(const Tokens& tokens, int chunked_end = 0);

 private:
  Executor& executor_;
  const Layout& layout_;
  std::deque<Sequence> sequences_;
  std::vector<PageId> free_pages_;
  std::vector<SlotId> free_slots_;
};

/// Copies out one output's logits.
std::vector<float> logits_at(const StepResult& result, size_t output, size_t vocabulary);

}  // namespace treadle::conformance
