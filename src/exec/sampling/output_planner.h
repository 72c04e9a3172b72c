#pragma once

#include <span>
#include <vector>

#include "exec/executor.h"
#include "exec/sampling/output.h"

namespace treadle::sampling {

struct MarkedToken {
  TokenId token = 0;
  Mark mark = 0;
};

/// What an admission puts in its slot. Every other token's mark is 0.
struct SlotContents {
  std::vector<MarkedToken> marks;
  std::vector<SpecialToken> specials;
};

/// A step's outputs as jobs, and the way back from their tokens to its rows.
struct OutputPlan {
  std::vector<OutputJob> jobs;
  std::vector<RowResult> rows;

  /// Completes `rows`, once, and brings the tokens of failed outputs into range.
  void settle(std::span<TokenId> tokens, std::span<const float> logprobs);
};

/// The host's half of an output stage: it remembers each slot's parameters.
class OutputPlanner {
 public:
  explicit OutputPlanner(const Layout& layout);

  /// Returns null if the sequence needs no marks. The contents last until the next call.
  const SlotContents* admit(const Admission& admission);
  void plan(const Step& step, OutputPlan& plan) const;

 private:
  std::vector<OutputJob> slots_;  // What all the jobs of a slot have in common.
  std::vector<Mark> marks_;       // Zero between calls.
  SlotContents contents_;
};

/// An output stage's arrays with their sizes filled in. Refuses a vocabulary that is too large.
OutputArrays describe_outputs(const ExecutorOptions& options, const Layout& layout,
                              OutputInputs inputs);

}  // namespace treadle::sampling
