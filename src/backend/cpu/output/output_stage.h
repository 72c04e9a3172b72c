#pragma once

#include <memory>

#include "exec/executor.h"
#include "exec/output_inputs.h"

namespace treadle {
class ThreadPool;
}

namespace treadle::cpu {

/// Turns a step's logits into its result: processors, sampling, verification, log-probabilities.
class OutputStage {
 public:
  /// `options` has its defaults. `pool` must outlive the stage.
  OutputStage(const ExecutorOptions& options, const Layout& layout, OutputInputs inputs,
              ThreadPool& pool);
  ~OutputStage();

  /// Takes in the step's admissions, then draws. Call it for every step, after the forward pass.
  /// The result, with `logits` if the step wants them, lasts until the next call or pass.
  StepResult run(const Step& step);

  const float* distributions() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace treadle::cpu
