#pragma once

#include <array>
#include <vector>

#include "exec/executor.h"
#include "exec/output_inputs.h"
#include "exec/step.h"

namespace treadle::cpu {

/// A step that owns what its spans and pointers name. Its memory serves one step after another.
class StepCopy {
 public:
  /// Copies all but the masks, which may not have been filled in yet.
  void assign(const Step& step);
  void copy_masks();
  /// Gives the rows that continue their start and first token, and moves each row's cursor past it.
  void advance(std::span<Cursor> cursors);
  Step& step() { return step_; }

 private:
  Step step_;
  std::vector<PageId> pages_;
  std::vector<TokenId> histories_;
  std::vector<SamplingParams> params_;
  std::vector<uint32_t> masks_;
};

/// The steps in flight, oldest first.
class StepQueue {
 public:
  bool empty() const { return popped_ == pushed_; }
  void push(const Step& step);
  StepCopy& front();
  StepCopy& back() { return steps_[(pushed_ - 1) % steps_.size()]; }
  /// The step lasts until the next push.
  StepCopy& pop();

 private:
  std::array<StepCopy, Executor::kStepsInFlight> steps_;
  size_t pushed_ = 0;
  size_t popped_ = 0;
};

}  // namespace treadle::cpu
