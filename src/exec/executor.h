#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "exec/step.h"
#include "treadle/layout.h"

namespace treadle {

/// Totals since the executor was made.
struct ExecutorCounters {
  int64_t bytes_read = 0;        ///< The least that the steps had to read: weights and cache.
  int64_t expert_blocks = 0;     ///< Routed blocks run, over all steps.
  int64_t distinct_experts = 0;  ///< Experts that had a token, summed over those blocks.
};

/// One kind of kernel, over the steps profiled.
struct KernelProfile {
  std::string name;
  int64_t launches = 0;
  double seconds = 0;
  int64_t bytes = 0;
};

/// The seam between the engine and a back end. Calls come from one thread at a time.
///
/// A token's logits depend only on the model, the tokens up to it and which of those were
/// `Row::chunked`: never on the other rows, on where rows end, or on which pages and slots were
/// used.
class Executor {
 public:
  static constexpr int kStepsInFlight = 2;

  virtual ~Executor() = default;

  /// The hardware in use, for the log.
  virtual std::string description() const = 0;
  virtual const Layout& layout() const = 0;

  /// Queues a step, which must be valid. Steps run in order.
  virtual void submit(const Step& step) = 0;
  /// Reads the masks of the last step submitted, which draws nothing until then: they can be filled
  /// in during its forward pass. Must precede the next `submit`, and that step's `wait`.
  virtual void masks_ready() = 0;
  /// Waits for the oldest step in flight. Throws on a device fault.
  virtual StepResult wait() = 0;

  /// [ExecutorOptions::distributions, vocabulary] probabilities in the back end's own memory.
  virtual const float* distributions() const = 0;
  virtual ExecutorCounters counters() const = 0;

  /// Times each kernel of the steps from now on. `end_profile` stops that, and reports.
  virtual void begin_profile() {}
  virtual std::vector<KernelProfile> end_profile() { return {}; }
};

}  // namespace treadle
