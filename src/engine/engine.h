#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/budget.h"
#include "exec/executor.h"
#include "model/spec.h"
#include "schedule/request.h"
#include "schedule/stats.h"

namespace treadle {

/// Runs on the engine's thread, so it must be quick. It may call `submit` and `cancel`.
using UpdateHandler = std::function<void(Update)>;

struct Submission {
  std::shared_ptr<const RequestGroup> request;
  UpdateHandler handler;  ///< For all of its choices.
};

/// Times, as shares of a step that decodes one token.
struct DraftCosts {
  float verify = 0.3F;  ///< What one more token adds to that step.
  float draft = 0;      ///< What the draft model takes for a token.
};

struct EngineOptions {
  bool prefix_caching = true;
  /// Draft from each request's own prompt and output. A draft model fills the gaps.
  bool lookup_speculation = true;
  DraftCosts draft_costs;   ///< From `estimate_draft_costs`.
  int max_waiting = 16384;  ///< Choices that have not started. Tenants share it as a Budget.
  int tenant_count = 1;
  /// For the slow masks of one step. See `MaskRunner`.
  std::chrono::milliseconds mask_time_limit{100};
  /// A request is admitted only if the cache then has room for this many more tokens of every
  /// running sequence, which bounds how often any is preempted.
  int reserve_tokens = 256;
  /// A step that takes longer is reported as a fault, for as long as it lasts.
  std::chrono::milliseconds step_timeout = std::chrono::minutes(10);
};

/// What speculation costs for a model on a device (not `automatic`), with a draft model or none.
DraftCosts estimate_draft_costs(Device device, const ModelSpec& model,
                                const ModelSpec* draft_model = nullptr);

/// The options for a draft model's executor, from those for the target's. Make the draft model's
/// first: the target's cache takes the memory that is left.
ExecutorOptions draft_executor_options(ExecutorOptions target);

struct EngineStats : SchedulerStats {
  ExecutorCounters executor;
};

/// Runs requests, token ids in and token ids out, on a thread of its own. Safe to call from any.
class Engine {
 public:
  /// `draft_executor`, if given, runs a smaller model with the same vocabulary on the same device.
  Engine(std::unique_ptr<Executor> executor, const EngineOptions& options,
         std::unique_ptr<Executor> draft_executor = nullptr);
  /// Cancels what is in flight.
  ~Engine();

  /// Throws InvalidArgument, Overloaded, or Error after a device fault; the handler is then never
  /// called.
  RequestId submit(Request request, UpdateHandler handler);
  /// Takes all of the requests, and plans them together, or throws and takes none. They must have
  /// one tenant. Returns the id of every choice.
  std::vector<RequestId> submit(std::vector<Submission> submissions);
  /// Does nothing if the request has finished.
  void cancel(RequestId id);

  const Layout& layout() const;
  EngineStats stats() const;
  /// Why the engine cannot serve: a device fault, or a step that does not end.
  std::optional<std::string> fault() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace treadle
