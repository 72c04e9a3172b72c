#pragma once

#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "cache/cache.h"
#include "exec/executor.h"
#include "schedule/drafter.h"
#include "schedule/request.h"

namespace treadle {

/// Drafts with a smaller model, which has an executor and a cache of its own. It reads a sequence
/// only when asked to draft for it, a chunk a step.
///
/// Recurrent state cannot be wound back over the steps that draw the drafts. So it is copied before
/// them and restored after, and the drafts that were kept are read again.
class ModelDrafter final : public Drafter {
 public:
  static constexpr int kMaxSequences = 32;  ///< In a larger batch, drafts no longer pay.
  static constexpr int kDistributions = 128;

  /// The executor must have `kDistributions` distributions.
  ModelDrafter(std::unique_ptr<Executor> executor, float cost, bool prefix_caching);

  float cost() const override { return cost_; }
  void forecast(std::span<const Sequence* const> sequences, std::span<Forecast> forecasts) override;
  const float* draft(std::span<Draft* const> drafts) override;
  void verified(const Sequence& sequence, int drafted, int kept) override;
  void forget(const Sequence& sequence) override;

 private:
  /// The draft model's side of one sequence.
  struct Shadow {
    HitRate kept{0.7F};
    int pause = 0;  ///< Forecasts for which it sits out, having found the cache full.
    std::optional<Lease> lease;
    int computed = 0;            ///< Positions that hold the sequence's own tokens.
    std::optional<Rings> saved;  ///< Its recurrent state at `computed`, if the slot's has gone on.
    SamplingParams sampling;
  };

  bool reserve(const Draft& draft, Shadow& shadow);
  void close(const Sequence& sequence, Shadow& shadow);
  void plan_first_step(std::span<Draft* const> drafts);
  void save_states(std::span<Draft* const> drafts);
  void take_snapshots();
  void plan_next_step(std::span<Draft* const> drafts, int index);
  void add_row(Row row, Draft& draft, int index);
  void collect(int index);

  std::unique_ptr<Executor> executor_;
  float cost_;
  Cache cache_;
  std::unordered_map<RequestId, Shadow> shadows_;
  int leases_ = 0;
  std::vector<const Sequence*> at_turn_point_;  ///< Those whose rows have just stopped there.
  Step step_;
  /// For the step that draws each draft, whose each row is.
  std::array<std::vector<Draft*>, kMaxDrafts> owners_;
};

}  // namespace treadle
