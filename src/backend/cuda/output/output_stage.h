#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>

#include "exec/executor.h"
#include "exec/output_inputs.h"

namespace treadle::cuda {

/// Turns a step's logits into its result: processors, sampling, verification, log-probabilities.
class OutputStage {
 public:
  /// The device memory that a stage will take. `options` has its defaults. Of `layout`, only
  /// `vocabulary`, `slot_count` and `max_step_outputs` matter.
  static int64_t device_bytes(const ExecutorOptions& options, const Layout& layout);

  OutputStage(const ExecutorOptions& options, const Layout& layout, OutputInputs inputs);
  ~OutputStage();

  /// Queues the step's admissions and parameters, ahead of its forward pass. Never captured.
  /// Returns a number below 8 that names the set of kernels that `launch` will now use: 0 for
  /// steps with neither wide filters nor processors nor log-probabilities.
  uint32_t prepare(const Step& step, cudaStream_t stream);

  /// Queues the masks of the last step prepared, if it has any. Never captured.
  void upload_masks(std::span<const uint32_t> masks, cudaStream_t stream);

  /// Queues the kernels, for at most `capacity` outputs. A captured launch serves every later step
  /// that has no more outputs, and for which `prepare` returns the same number.
  void launch(int capacity, cudaStream_t stream);

  /// The result of the oldest step prepared and not yet collected, which must have finished. The
  /// kernels write it straight to host memory. `logits` is left empty.
  StepResult collect();

  const float* distributions() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace treadle::cuda
